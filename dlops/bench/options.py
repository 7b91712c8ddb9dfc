"""What to measure."""

import fnmatch
from dataclasses import dataclass

from .workloads import DIRECTIONS

SECTIONS = {
    "conv": "the workloads against cuDNN, MIOpen or torch's CPU kernels, with their scratch",
    "portable": "the same rows on the portable main loop",
    "instances": "every instance on the workloads, against the default choice",
    "held-out": "the same on 30 random shapes",
    "layers": "164 layers drawn at random from 42 public models, against the same peers",
    "special-layers": "patch embeddings, STFTs, and long or large depthwise filters",
    "layers-fast": 'the dense model layers in float32, with precision="fast", against TF32',
    "layers-exact": "the same at full precision, against the peer without TF32",
    "winograd": 'wide 3x3 and 3x3x3 layers with precision="fast", alone and after a norm',
    "group-norm": "GroupNorm + SiLU + pad against torch.compile and comfy-kitchen",
    "group-norm-backward": "the gradient of GroupNorm + SiLU against torch.compile",
    "batch-norm": "BatchNorm training, forward and backward, in both memory orders",
    "matmul": "linear layers and a batched product against torch",
    "attention": "VAE, U-Net and transformer heads against torch, on every kernel that takes them",
    "models": "17 public models under enable() and after optimize, against eager torch",
    "compiled": "the same models on the back end of torch.compile, against its default one",
    "programs": "those that are no VAEs, exported: host time, peak memory, and loading",
    "training": "ResNet-50, ResNeXt-50 and ConvNeXt-T steps after optimize, against eager torch",
    "optimized-decode": "diffusers' AutoencoderKL.decode after optimize, against eager torch",
    "jax-grad": "jit(grad) of the grouped suite against lax.conv_general_dilated",
    "decoder": "dlops.vae's Flux decoder against torch.compile, and its first call",
    "decoder-budget": "the same under memory budgets: peaks, times, and a 4096x4096 picture",
    "video-decoder": "dlops.vae's Wan 2.1 decoder against torch.compile",
    "wan22-decoder": "its Wan 2.2 decoder on 61 frames of 704x1280, whole and within 5 GiB",
    "encoder": "its Flux and Wan 2.1 encoders against torch.compile",
    "optimized-vae": "diffusers' VAEs after optimize_vae, against torch.compile; first calls",
    "vae-budget": "Flux, Wan 2.2 and HunyuanVideo after optimize_vae, under memory budgets",
    "scaling": "a convolution's time per output element at ten times the size",
    "onnx": "four exported models in ONNX Runtime with the custom ops, on the CPU",
    "onnx-programs": "the same models as programs, against ONNX Runtime on the CPU",
    "cpu-kinds": "tiny maps, a wide dilation, LayerNorm's gradient, pools and resizing, in float32",
    "host": "host time per call, from torch and CuPy",
    "import": "import dlops and the first convolution, in a new process",
}
CPU_SECTIONS = ("conv", "group-norm", "onnx", "onnx-programs")
GPU_SECTIONS = tuple(name for name in SECTIONS if not name.startswith(("onnx", "cpu-")))


@dataclass(frozen=True)
class Options:
    sections: tuple[str, ...] = ()  # none means those that suit the device
    rows: tuple[str, ...] = ()  # patterns; none means every row
    directions: tuple[str, ...] = DIRECTIONS
    device: str | None = None
    budget: float = 0.03  # seconds of samples for each time
    compile: bool = True
    seed: int = 0  # of the held-out shapes

    def wants(self, name: str) -> bool:
        """A pattern matches a row's whole name, its suite, or its name within the suite."""
        parts = (name, *name.split("/"))
        return not self.rows or any(fnmatch.filter(parts, pattern) for pattern in self.rows)
