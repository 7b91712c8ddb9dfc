"""One module's calls as programs: a trace for each state of the module and form of the call."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlops.torch.dropin.convs import has_tf32

from .effects import Draws, Effects, Snapshot
from .frozen import Frozen
from .replay import Replay
from .session import Session, thread
from .survey import LIBRARIES, Survey, UntraceableError, is_same
from .tracer import Tracer
from .unchanged import Unchanged, identity
from .watchers import modules_of, watcher

GRADIENTS = "the call needs gradients"
_MOST_TRACES = 64
_MOST_MISSES = 16  # in a row, on arguments of a form that was traced before
# Tracing changes a module's containers for a while.
_tracing = threading.RLock()


class _State(NamedTuple):
    survey: Survey
    unchanged: Unchanged
    key: Hashable  # quicker to compare than the fingerprint
    places: dict[int, int]  # of its tensors and containers, by identity


class _Trace(NamedTuple):
    replay: Replay
    others: list[Any]  # tensors that no survey found


class Region:
    def __init__(self, name: str) -> None:
        self.name = name
        self._state: _State | None = None
        self._keys: dict[Hashable, Hashable] = {}
        self._traces: dict[tuple[Hashable, Hashable], _Trace | str] = {}
        self._misses = 0
        self._frozen = Frozen()

    def call(
        self, session: Session, module: nn.Module, args: Any, kwargs: Any, unread: str | None
    ) -> Any:
        """Raises `UntraceableError` before anything has happened.

        `unread` is the keyword of a list that nobody reads afterwards, so it need not be filled.
        """
        state, given = self._survey(module), Survey((args, kwargs))
        own = state.survey
        leaves = own.leaves() + given.leaves()
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in leaves):
            raise UntraceableError(GRADIENTS)
        # An argument may be one of the module's own tensors or lists.
        shared = _shared(given.leaves() + given.containers, state.places)
        key = state.key, (given.fingerprint, shared, _switches(), session.budget is None, unread)
        objects, containers = own.objects + given.objects, own.containers + given.containers
        if (trace := self._traces.get(key)) is None:
            with _tracing:
                self._count_miss(key[1])
                try:
                    call = partial(_called, module, args, kwargs, unread)
                    trace = self._trace(session, module, call, own, given)
                except UntraceableError as error:
                    trace = str(error)
                if len(self._traces) >= _MOST_TRACES:
                    del self._traces[next(iter(self._traces))]
                self._traces[key] = trace
        else:
            self._misses = 0
        if isinstance(trace, str):
            raise UntraceableError(trace)

        replay, leaves = trace.replay, leaves + trace.others
        with torch._C._DisableAutocast():  # the trace has its casts
            if session.budget is None:
                results = replay(session, leaves, containers)
            else:  # the mode counts the memory of torch's ops
                results = session.serving(replay, session, leaves, containers)
        return replay.effects.apply(results, objects, containers)

    def _survey(self, module: nn.Module) -> _State:
        if (state := self._state) and state.unchanged:
            return state
        with _tracing:
            if reason := watcher(modules_of(module)):
                raise UntraceableError(reason)
            survey = Survey(module)
            values = survey.leaves() + survey.containers
            if len(self._keys) >= _MOST_TRACES:
                self._keys.clear()
            key = self._keys.setdefault((survey.fingerprint, _shared(values, {})), object())
            places = {identity(value): index for index, value in enumerate(values)}
            state = self._state = _State(survey, survey.from_now_on(), key, places)
            return state

    def _count_miss(self, form: Hashable) -> None:
        if self._misses >= _MOST_MISSES:
            raise UntraceableError("its attributes change in every call")
        self._misses += any(form == known for _, known in self._traces)

    def _trace(
        self,
        session: Session,
        module: nn.Module,
        call: Callable[[], Any],
        own: Survey,
        given: Survey,
    ) -> _Trace:
        weights = own.leaves()
        leaves = [*weights, *given.leaves()]
        tracer, before, effects = Tracer(leaves), own.named_values(), None
        try:
            effects = _record(tracer, call, own, given)
        except Exception as error:  # a fault of the model's own comes again when it runs as Python
            if tracer.failure is None and _is_signal(error):
                raise
            summary = f"{type(error).__name__}: {error}".partition("\n")[0]
            tracer.failure = tracer.failure or f"tracing it raised {summary}"
        if tracer.fill_survivors():
            raise UntraceableError(tracer.failure or "it keeps a tensor outside its attributes")
        if tracer.failure or effects is None:
            raise UntraceableError(tracer.failure)
        if not all(map(is_same, own.named_values(), before)):
            raise UntraceableError("it changes a global, a class or a closure")
        frozen = self._frozen if session.settings.freeze else None
        registered = {*map(id, module.parameters()), *map(id, module.buffers())}
        places = [index for index, x in enumerate(weights) if id(x) in registered]
        replay = Replay(self.name, tracer, effects, session, frozen, places)
        return _Trace(replay, tracer.leaves[len(leaves) :])


def _called(module: nn.Module, args: Any, kwargs: Any, unread: str | None) -> Any:
    return module._call_impl(*args, **kwargs | ({unread: [*kwargs[unread]]} if unread else {}))


def _record(tracer: Tracer, call: Callable[[], Any], own: Survey, given: Survey) -> Effects:
    containers = own.containers + given.containers
    snapshot = Snapshot(containers)
    draws = Draws(own.objects + given.objects)
    try:
        thread.is_stock = True
        with tracer.recording():
            result = call()
    finally:
        thread.is_stock = False
        changes, has_drawn = snapshot.undo(), draws.undo()
    if has_drawn:
        tracer.refuse("it draws from Python's or NumPy's generator")
    return Effects(result, changes, own.objects + given.objects, containers, tracer)


def _is_signal(error: Exception) -> bool:
    """Of a kind that tracing does not cause, and that may not come again, as a cancellation."""
    home = type(error).__module__.partition(".")[0]
    return isinstance(error, torch.OutOfMemoryError) or home not in LIBRARIES


def _shared(values: list[Any], places: dict[int, int]) -> Hashable:
    """Which of the values are one and the same, or among those that have `places`."""
    ids = [*map(identity, values)]
    if len({*ids}) == len(ids) and places.keys().isdisjoint(ids):
        return None
    first: dict[int, int] = {}
    return (*((first.setdefault(each, at), places.get(each)) for at, each in enumerate(ids)),)


def _switches() -> Hashable:
    """Those of torch that decide which ops a model runs, or how precisely."""
    casts = (torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda"))
    matmul = torch._C._get_fp32_precision_getter("cuda", "matmul")
    device = torch._C._len_torch_function_stack() and torch.get_default_device()
    return *casts, has_tf32(), matmul, torch.get_default_dtype(), device, torch.is_grad_enabled()


def first_size(args: Any, kwargs: Any) -> int:
    return next((x.numel() for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), 0)
