"""`optimize_vae`, and how it takes over an autoencoder's methods and its modules' calls."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import (
    _get_function_stack_at,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module

from dlops.errors import InvalidTypeError
from dlops.frameworks.torch import has_function_mode
from dlops.schema import options
from dlops.torch.dropin.aten import check_precision
from dlops.torch.dropin.callers import calls_torch
from dlops.torch.dropin.plans import obstacle, require_torch

from .loops import CACHE, Loop, UnforeseenError
from .region import GRADIENTS, Region, first_size
from .session import Session, Settings, thread
from .survey import LIBRARIES, UntraceableError
from .unchanged import are_same

Module = TypeVar("Module", bound=nn.Module)

_CALL = "_compiled_call_impl"  # as for `optimize`
_OWNER = "_dlops_vae"
_METHODS = ("encode", "decode")
# A shallow copy must not take the methods, which are bound to the original.
_COPIERS = ("__getstate__", "_replicate_for_data_parallel")
# Patches of these run once in a torch function mode. One of another function would run twice.
_BUILT_IN = ("conv", "linear", "scaled_dot_product_attention")
_unpatched: list[Any] = []  # all of torch.nn.functional, when it last had no patch


def optimize_vae(
    vae: Module,
    *,
    memory_budget: float | None = None,
    freeze: bool = False,
    precision: str | None = None,
    on_request: bool = False,
) -> Module:
    """Makes `vae.encode` and `vae.decode` run as programs, in place, and returns `vae`.

    They take the same arguments and give the same results. `report` lists what has run on torch,
    and `restore` undoes it.

    Args:
        memory_budget: Bytes for a call's tensors, beside the weights and the arguments.
        freeze: Prepares the weights once. An edit through `.data` then needs a `restore` first.
        precision: "exact" or "fast". By default, TF32 follows torch's switch.
        on_request: Leaves the calls outside a `vae_calls` block to torch.
    """
    require_torch("optimize_vae")
    if not isinstance(vae, nn.Module):
        raise InvalidTypeError(
            f"optimize_vae: vae is of type {type(vae).__name__}; pass a Module, such as pipe.vae"
        )
    check_precision("optimize_vae", precision)
    settings = Settings(
        options.memory_budget(memory_budget), bool(freeze), precision, bool(on_request)
    )
    if (owner := owner_of(vae)) is None or owner.settings != settings:
        release(vae)
        owner = _attach(vae, settings)
    owner.cover()
    return vae


def owner_of(vae: nn.Module) -> "_Owner | None":
    owner = vars(vae).get(_OWNER)
    return owner if owner is not None and owner.vae is vae else None


def release(module: nn.Module) -> None:
    """Undoes `optimize_vae` for every autoencoder and layer in the module."""
    for child in module.modules():
        vars(child).pop(_OWNER, None)
        _strip(vars(child), (_CALL, *_METHODS, *_COPIERS))


def _strip(attributes: dict[str, Any], names: Sequence[str]) -> None:
    for name in names:
        if isinstance(ours := attributes.get(name), _Scope | _Method | _Copier):
            del attributes[name]
            if ours.replaced is not None:
                attributes[name] = ours.replaced


def _attach(vae: nn.Module, settings: Settings) -> "_Owner":
    """Pickles name this function. They call it before `vae` has its attributes."""
    own = vars(vae)
    owner = own[_OWNER] = _Owner(vae, settings)
    names = [name for name in _METHODS if name in own or hasattr(type(vae), name)]
    own.update({name: _Method(owner, name, own.get(name)) for name in names})
    own.update({name: _Copier(vae, name) for name in _COPIERS})
    if not names:  # a vocoder has only `forward`
        own[_CALL] = _Scope(owner, vae, "")
    return owner


class _Owner:
    def __init__(self, vae: nn.Module, settings: Settings) -> None:
        self.vae, self.settings = vae, settings
        self.notes = Counter[tuple[str, str, str]]()
        self.leading: set[str] = set()  # the parts whose calls mark a call's progress

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.vae, self.settings)

    def cover(self) -> None:
        """Gives a scope to each module that could be worth a program."""
        for name, child in self.vae.named_modules():
            call = vars(child).get(_CALL)
            is_free = call is None or type(call).__module__ == "dlops.torch.modules"
            if name and is_free and _is_part(child):
                vars(child)[_CALL] = _Scope(self, child, name)
        sizes = {name: _size(child) for name, child in self.vae.named_children()}
        self.leading = {"", *(name for name in sizes if 20 * sizes[name] >= sum(sizes.values()))}

    def run(self, call: Callable[..., Any], args: Any, kwargs: Any, method: str = "") -> Any:
        """A call from outside. `method` names it, if it is the class's own `encode` or `decode`."""
        request = thread.request
        if owner_of(self.vae) is not self or (self.settings.on_request and request is None):
            return _on_torch(call, args, kwargs)
        budget = self.settings.memory_budget
        if request and request.memory_budget is not None:
            budget = request.memory_budget
        work = first_size(args, kwargs)
        progress = request.progress if request else None
        session = Session(self.settings, budget, progress, work, self.notes)
        if reason := self._obstacle(args, kwargs):
            session.decline("", "", reason)
            result = _on_torch(call, args, kwargs)
        else:
            is_new = (_CALL not in vars(child) and _is_part(child) for child in self.vae.children())
            if not self.leading or any(is_new):
                self.cover()
            try:
                thread.session = session
                result = self._foreseeing(session, partial(call, *args, **kwargs), method)
            except Exception:
                if not session.least_bytes:  # or it only ran to learn that figure
                    raise
            finally:
                thread.session = None
        session.finish()
        return result

    def _foreseeing(self, session: Session, call: partial[Any], method: str) -> Any:
        first = next(iter((*call.args, *call.keywords.values())), None)
        gathers = self.settings.freeze and session.budget is None
        if method and (loop := Loop.of(self.vae, method, first, gathers)):
            with suppress(UnforeseenError):
                session.loop = loop
                result = session.serving(call)
                loop.finish()
                return result
            session.loop = None
        return session.serving(call)

    def _obstacle(self, args: Any, kwargs: Any) -> str | None:
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        tensors = chain(given, self.vae.parameters())
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return GRADIENTS
        if has_function_mode():
            return "a torch function mode is active"
        if _has_patches():
            return "a function of torch.nn.functional is patched"
        return next(filter(None, map(obstacle, given)), None)


def _is_part(module: nn.Module) -> bool:
    is_empty = not (module._modules or module._parameters or module._buffers)
    return not is_empty and not isinstance(module, torch.jit.ScriptModule)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _has_patches() -> bool:
    functions = vars(F)
    if len(functions) == len(_unpatched) and are_same(functions.values(), _unpatched):
        return False
    for name, function in (seen := [*functions.items()]):
        if type(function) is FunctionType and not name.startswith(_BUILT_IN):
            home = str(function.__globals__.get("__name__")).partition(".")[0]
            if home not in LIBRARIES:
                return True
    _unpatched[:] = [function for _, function in seen]
    return False


def _on_torch(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        thread.is_stock = True
        return call(*args, **kwargs)
    finally:
        thread.is_stock = False


def _is_bypassed() -> bool:
    return is_dynamo_compiling() or thread.is_stock or bool(get_eval_frame_callback())


class _Method:
    def __init__(self, owner: _Owner, name: str, replaced: Any) -> None:
        self.owner, self.__name__, self.replaced = owner, name, replaced

    @property
    def __wrapped__(self) -> Any:
        vae = self.owner.vae
        return self.replaced or getattr(type(vae), self.__name__).__get__(vae)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_bypassed() or thread.session:
            return self.__wrapped__(*args, **kwargs)
        return self.owner.run(
            self.__wrapped__, args, kwargs, "" if self.replaced else self.__name__
        )


class _Copier:
    def __init__(self, vae: nn.Module, name: str) -> None:
        self.vae, self.name, self.replaced = vae, name, None

    def __call__(self) -> Any:
        copy = getattr(type(self.vae), self.name)(self.vae)
        _strip(copy if isinstance(copy, dict) else vars(copy), (*_METHODS, *_COPIERS))
        return copy


class _Scope:
    """Runs a module's call as programs. If it cannot, the module's own parts get their turn."""

    def __init__(self, owner: _Owner, module: nn.Module, name: str) -> None:
        self.owner, self.module, self.region = owner, module, Region(name)
        self.replaced = vars(module).get(_CALL)  # a scope of `optimize`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.module._call_impl(*args, **kwargs)
        module = sys._getframe(1).f_locals["self"]  # a replica has a copy of our module's __dict__
        if module is not self.module or _is_bypassed():
            return module._call_impl(*args, **kwargs)
        if (session := thread.session) is None:
            return self.owner.run(module, args, kwargs)
        depth = _len_torch_function_stack()
        if not depth or _get_function_stack_at(depth - 1) is not session.mode:
            return self._step(session, args, kwargs)
        try:
            _pop_torch_function_stack()
            return self._step(session, args, kwargs)
        finally:
            _push_on_torch_function_stack(session.mode)

    def _step(self, session: Session, args: Any, kwargs: Any) -> Any:
        if not (loop := session.loop) or loop.part is not self.module:
            return self._run(session, args, kwargs)
        if len(args) != 1 or not isinstance(kwargs.get(CACHE), list):
            raise UnforeseenError

        def run(x: Tensor, keeps_cache: bool) -> Any:
            return self._run(session, (x,), kwargs, None if keeps_cache else CACHE)

        return loop.step(run, args[0], kwargs[CACHE])

    def _run(self, session: Session, args: Any, kwargs: Any, unread: str | None = None) -> Any:
        module, name = self.module, self.region.name
        leads = name in self.owner.leading
        if has_function_mode() or torch._C._len_torch_dispatch_stack():
            reason = "a mode of torch is active"
        elif every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
            reason = "a hook watches every module"
        else:
            session.share = first_size(args, kwargs) / session.work if leads and session.work else 0
            try:
                return self.region.call(session, module, args, kwargs, unread)
            except UntraceableError as error:
                reason = str(error)
        session.decline(name, "", reason)
        if session.budget is not None and leads:
            warnings.warn(
                f"optimize_vae: {name or 'the model'} runs layer by layer, and may exceed the "
                f"memory budget: {reason}",
                stacklevel=4,
            )
        if calls_torch(type(module)) or not module._modules:
            return session.serving(module._call_impl, *args, **kwargs)
        return module._call_impl(*args, **kwargs)
