"""One adapter for each framework. A framework is imported only once its tensor has been seen."""

import importlib

from dlops.frameworks.base import Adapter

# A class's top-level package, with its name where only one class of the package is a tensor.
_MODULES = {
    "dlops.Tensor": "own",
    "numpy.ndarray": "numpy",
    "torch.Tensor": "torch",
    "cupy.ndarray": "cupy",
    "hip.NDBuffer": "hip",
    "rocm.NDBuffer": "hip",  # its home from hip-python 10 on
    "jax": "jax",
    "jaxlib": "jax",
}


def _module_of(tensor_type: type) -> str:
    for base in tensor_type.__mro__:
        package = base.__module__.partition(".")[0]
        if module := _MODULES.get(f"{package}.{base.__name__}") or _MODULES.get(package):
            return module
    return "foreign"


def adapter_for(tensor_type: type) -> Adapter:
    adapter: Adapter = importlib.import_module(f"{__name__}.{_module_of(tensor_type)}").ADAPTER
    return adapter.for_type(tensor_type)
