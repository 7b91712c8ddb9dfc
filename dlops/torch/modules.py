"""`optimize`: a model's convs and norms on dlops, with its code and its state left as they are.

A module keeps its parameters, hooks and `forward`. It becomes an instance of a subclass of its
class, which runs that `forward` with torch's conv and norm functions redirected.
"""

import copy
import functools
import inspect
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from dlops.errors import InvalidTypeError
from dlops.torch import counters, fusion
from dlops.torch.deferred import Scope, may_wait
from dlops.torch.layers import FORWARDS, channels_last
from dlops.torch.redirect import Redirect
from dlops.torch.reshapes import ViewAsReshape

Module = TypeVar("Module", bound=nn.Module)

_CONVS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_LAYERS = (*_CONVS, *fusion.NORMS, nn.LayerNorm)
_WIDEST_LAYER_NORM = 4096  # that the GPU kernels hold in registers
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Layer:
    name: str  # as in named_modules()
    type: str
    on_dlops: bool
    note: str  # what is fused with it, why it was left alone or not fused, or who may bypass it


@dataclass
class _Plan:
    redirects: bool = False
    to_channels_last: bool = False
    reshapes: bool = False
    fused: dict[str, str] = field(default_factory=dict)  # from fusion.fusions
    note: str = ""


def optimize(module: Module, *, fuse: bool = True, channels_last: bool = True) -> Module:
    """Moves a model's convs and norms to dlops, in place, and returns the model.

    Its `state_dict` keys stay. `report` says what was fused, and what was left alone and why.

    Args:
        fuse: Joins a norm with the activation after it, and a BatchNorm with a residual add too.
        channels_last: Keeps conv weights and results channels-last in memory, which is faster.
    """
    if not isinstance(module, nn.Module):
        raise InvalidTypeError(f"optimize: module is of type {type(module).__name__}, not a Module")
    if any(hasattr(child, "_dlops_plan") for child in module.modules()):
        _restore(module)
    plans = {child: _Plan() for child in module.modules()}
    for child, plan in plans.items():
        plan.redirects = _is_layer(child) and _reason_to_leave(child) is None
        plan.to_channels_last = channels_last and plan.redirects and isinstance(child, _CONVS)
    for layer in plans:
        if isinstance(layer, nn.TransformerEncoderLayer):
            for norm in (layer.norm1, layer.norm2):
                plans[norm].note = "torch's fused layer may compute it in inference"
    if fuse:
        _plan_fusions(module, plans)
    for child, plan in plans.items():
        plan.reshapes = any(plans[m].to_channels_last for m in child.modules()) and _views(child)
        if plan.to_channels_last:
            _store_channels_last(child)
        if plan.redirects or plan.fused or plan.reshapes:
            child._dlops_plan = plan  # type: ignore[assignment]
            child.__class__ = _optimized_class(type(child))  # type: ignore[arg-type]
    return module


def report(module: nn.Module) -> list[Layer]:
    """Each conv and norm of a model that `optimize` has seen."""
    layers = []
    for name, child in module.named_modules():
        if _is_layer(child):
            plan = getattr(child, "_dlops_plan", _Plan())
            note = plan.note if plan.redirects else _reason_to_leave(child) or "not optimized yet"
            layers.append(Layer(name, type(child).__name__, plan.redirects, note))
    return layers


def _is_layer(module: nn.Module) -> bool:
    """A conv or a norm of any kind, whether dlops has it or not."""
    is_leaf = next(module.children(), None) is None
    name = type(module).__name__
    return isinstance(module, _LAYERS) or (is_leaf and ("Norm" in name or "Conv" in name))


def _reason_to_leave(module: nn.Module) -> str | None:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy; run the model once first"
    if not isinstance(module, _LAYERS):
        return "it is no torch Conv, ConvTranspose, GroupNorm, BatchNorm or LayerNorm"
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    if isinstance(module, nn.LayerNorm):
        if len(module.normalized_shape) != 1:
            return f"it normalises the axes {module.normalized_shape}, not the last one alone"
        if module.normalized_shape[0] > _WIDEST_LAYER_NORM:
            return f"it has over {_WIDEST_LAYER_NORM} channels, where torch's kernels are faster"
        if not _calls_layer_norm(type(module)):
            return "its forward does not call F.layer_norm"
    dtype = next((p.dtype for p in module.parameters() if p.dtype not in _TYPES), None)
    return None if dtype is None else f"its parameters are {dtype}"


def _calls_layer_norm(cls: type) -> bool:
    """Many subclasses keep only LayerNorm's parameters, and spell out the arithmetic."""
    for base in cls.__mro__:
        if "forward" not in vars(base):
            continue
        code = getattr(inspect.unwrap(vars(base)["forward"]), "__code__", None)
        names = () if code is None else code.co_names
        if "layer_norm" in names or "forward" not in names:
            return "layer_norm" in names
    return False


def _views(module: nn.Module) -> bool:
    classes = [cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.")]
    codes = (getattr(value, "__code__", None) for cls in classes for value in vars(cls).values())
    return any(code is not None and "view" in code.co_names for code in codes)


def _store_channels_last(conv: nn.Module) -> None:
    weight = conv._parameters.get("weight")  # a parametrised weight is computed in each call
    if weight is not None:
        weight.data = channels_last(weight.data)


def _plan_fusions(root: nn.Module, plans: dict[nn.Module, _Plan]) -> None:
    shared = {id(tensor): tensor for tensor in (*root.parameters(), *root.buffers())}
    for parent, plan in plans.items():
        norms = {name: m for name, m in parent.named_children() if type(m) in fusion.NORMS}
        if isinstance(parent, fusion.NORMS) and type(parent) not in fusion.NORMS:
            norms[fusion.ITSELF] = parent
        norms = {name: norm for name, norm in norms.items() if plans[norm].redirects}
        if not norms:
            continue
        try:
            found, excuse = fusion.fusions(copy.deepcopy(parent, shared)), ""
        except Exception as error:  # the model's own code failed on a symbolic input
            found, excuse = {}, f"not fused: cannot trace {type(parent).__name__}: {error}"
        plan.fused = {name: joined for name, joined in found.items() if name in norms}
        for name, norm in norms.items():
            plans[norm].note = f"fused with {found[name]}" if name in found else excuse


def _restore(root: nn.Module) -> None:
    for module in root.modules():
        if vars(module).pop("_dlops_plan", None) is not None:
            module.__class__ = type(module).__base__  # type: ignore[assignment]


def _new_instance(cls: type) -> Any:
    return object.__new__(_optimized_class(cls))


@functools.cache
def _optimized_class(cls: Any) -> Any:
    shortcut = FORWARDS.get(cls.forward)  # which spares the cost of the Redirect mode

    @functools.wraps(cls.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if shortcut and len(args) == 1 and type(args[0]) is torch.Tensor and not kwargs:
            plan = getattr(self, "_dlops_plan", None)
            if plan is not None and plan.redirects:
                defers = not torch.compiler.is_compiling() and may_wait(self)
                result = shortcut(self, args[0], plan.to_channels_last, defers)
                if result is not None:
                    return result
        return _forward(cls.forward, self, args, kwargs)

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _new_instance, (cls,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), members)


def _forward(original: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plan = getattr(module, "_dlops_plan", None)
    if plan is None:  # such as a slice of a Sequential
        return original(module, *args, **kwargs)
    if plan.reshapes:
        mode = ViewAsReshape()
        with mode:
            result = _run(plan, original, module, args, kwargs)
        mode.require_current((result, args, kwargs))
        return result
    return _run(plan, original, module, args, kwargs)


def _run(plan: _Plan, original: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # The compiler cannot follow a Deferred, and fuses what comes after a norm by itself.
    is_eager = not torch.compiler.is_compiling()
    fuses = is_eager and plan.fused and not _is_observed(module)
    if plan.redirects:
        if fuses and fusion.ITSELF in plan.fused:
            with Redirect(plan.to_channels_last, True):
                return Scope(()).run(original, module, *args, **kwargs)
        with Redirect(plan.to_channels_last, is_eager and may_wait(module)):
            return original(module, *args, **kwargs)
    if fuses:
        scope = Scope(tuple(map(module._modules.get, plan.fused)))
        return counters.gathering(scope.run, original, module, *args, **kwargs)
    return original(module, *args, **kwargs)


def _is_observed(parent: nn.Module) -> bool:
    """A hook on a norm, or on the activation after it, must see a tensor."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    if everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks:
        return True
    for m in parent._modules.values():
        if m is not None and (
            m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        ):
            return True
    return False
