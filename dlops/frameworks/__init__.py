"""One adapter for each framework. A framework is imported only once its tensor has been seen."""

import functools
import importlib

from dlops.frameworks.base import Adapter

# A base class's top-level package and name, to the module of its adapter.
_MODULES = {
    ("dlops", "Tensor"): "own",
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
}


@functools.cache
def adapter_for(tensor_type: type) -> Adapter:
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in tensor_type.__mro__)
    name = next((_MODULES[key] for key in keys if key in _MODULES), "foreign")
    adapter: Adapter = importlib.import_module(f"{__name__}.{name}").ADAPTER
    return adapter.for_type(tensor_type)
