"""GroupNorm, SiLU and a convolution on an AMD GPU, with hip-python and no framework.

pip install ".[rocm]"
python examples/hip_python.py [DEVICE_INDEX]
"""

import sys

import numpy as np
from hip import hip

import dlops


def checked(returned):
    status, *values = returned
    if status != hip.hipError_t.hipSuccess:
        raise RuntimeError(status)
    return values[0] if values else None


def upload(array, stream):
    memory = checked(hip.hipMalloc(array.nbytes))
    checked(hip.hipMemcpyHtoDAsync(memory, array, array.nbytes, stream))
    return memory.configure(shape=array.shape, typestr=array.dtype.name, stream=stream)


def main(device):
    checked(hip.hipSetDevice(device))
    stream = checked(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
    rng = np.random.default_rng(0)
    image = rng.standard_normal((1, 16, 16, 32)).astype(np.float16)
    filters = (rng.standard_normal((32, 3, 3, 32)) / 17).astype(np.float16)
    result = np.zeros_like(image)
    x, weight, out = (upload(array, stream) for array in (image, filters, result))

    # Each op runs on its first argument's stream, or on the one that it is given.
    norm = {"activation": "silu", "layout": "NHWC"}
    conv = {"padding": 1, "layout": "NHWC", "weight_layout": "OHWI"}
    hidden = dlops.group_norm(x, 8, **norm)  # a dlops.Tensor
    dlops.conv2d(hidden, weight, out=out, stream=stream, **conv)

    checked(hip.hipMemcpyDtoHAsync(result, out, result.nbytes, stream))
    checked(hip.hipStreamSynchronize(stream))
    for memory in (x, weight, out):
        checked(hip.hipFree(memory))
    checked(hip.hipStreamDestroy(stream))

    expected = dlops.reference.conv2d(dlops.reference.group_norm(image, 8, **norm), filters, **conv)
    error = np.abs(result - expected).max()
    print(f"largest error against float64: {error:.1e}")
    return int(not error < 1e-2)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
