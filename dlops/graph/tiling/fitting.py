"""Finds a tiling that keeps a budget as the engine plans it, scratch and gaps included."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from dlops.calls.program import Explanation, Program, Views
from dlops.errors import BudgetError
from dlops.graph.blueprint import Blueprint
from dlops.graph.nodes import Graph, Input, Node
from dlops.graph.precision import types_that_join_norms
from dlops.graph.rules.winograd import part_caches
from dlops.graph.tiling.cuts import extents
from dlops.graph.tiling.tiler import Choice, Tiler
from dlops.schema.views import Device, View, dtype_code

_ATTEMPTS, _FEW_CALLS = 7, 1000
_FITTING = threading.RLock()


def outline(node: Node, device: Device) -> View:
    """An input that has no memory yet."""
    assert isinstance(node.op, Input)
    return View(0, extents(node), (), dtype_code(node.dtype), *device).packed(node.op.order)


class Trial(NamedTuple):
    fitter: "Fitter"
    choice: Choice | None  # None leaves the graph whole
    arena: int
    results: int
    seconds: float

    @property
    def bytes(self) -> int:
        return self.arena + self.results

    def program(self, budget: int | None = None) -> Program:
        """The engine refuses any plan of it that exceeds `budget`."""
        return self.fitter.program(self.choice, budget)


class Fitter:
    """For one set of inputs. What it answers depends on the budget alone, not on earlier ones."""

    def __init__(
        self,
        base: Program,
        blueprint: Blueprint,
        views: Views,
        archs: Sequence[str | None],
        whole: Sequence[Explanation] | None = None,
    ) -> None:
        """`base` has the weights. A tiling must fit all `archs`, whose plans `whole` has."""
        self._base, self._blueprint, self._views, self._archs = base, blueprint, views, archs
        self.precision = blueprint.precision
        self._trials: dict[Hashable, Trial] = {}
        self._latest: tuple[Choice | None, Program] | None = None
        self.whole = self._trial(None, whole)

    @cached_property
    def _tiler(self) -> Tiler:
        graph = part_caches(self._blueprint.graph, types_that_join_norms(self.precision))
        return Tiler(graph, self._blueprint.in_place, self._scratch)

    @cached_property
    def _exact(self) -> "Fitter | None":
        """The same graph without Winograd, if it has any: slower, but with less scratch."""
        if self.precision == "exact":
            return None
        exact = Fitter(
            self._base, replace(self._blueprint, precision="exact"), self._views, self._archs
        )
        return None if exact.whole[2:] == self.whole[2:] else exact

    def _scratch(self, graph: Graph) -> int:
        writer = replace(self._blueprint, graph=graph, names=["probe"], in_place={}).written()
        program = self._base._with_steps(writer.header())
        views = tuple(outline(node, self._views[0].device) for node in graph.inputs)
        plans = (program._explained(views, arch) for arch in self._archs)
        return max(step.scratch_bytes for plan in plans for step in plan.steps)

    def program(self, choice: Choice | None, budget: int | None = None) -> Program:
        latest, self._latest = self._latest, None
        if latest and latest[0] is choice and budget is None:
            return latest[1]
        writer = self._blueprint.written(choice.sequenced() if choice else None)
        return self._base._with_steps(
            writer.header(**{} if budget is None else {"memory_budget": budget})
        )

    def _trial(self, choice: Choice | None, plans: Sequence[Explanation] | None = None) -> Trial:
        if plans is None:
            program = self.program(choice)
            plans = [program._explained(self._views, arch) for arch in self._archs]
            self._latest = choice, program
        arena, results = (
            max(plan.arena_bytes for plan in plans),
            plans[0].peak_bytes - plans[0].arena_bytes,
        )
        return Trial(
            self, choice, arena, results, sum(step.estimated_seconds for step in plans[-1].steps)
        )

    def _tried(self, choice: Choice) -> Trial:
        if choice.key not in self._trials:
            self._trials[choice.key] = self._trial(choice)
        return self._trials[choice.key]

    def searched(self, budget: int) -> Trial | None:
        found = self._shrunk(budget)
        if found is self.whole or not self._exact:
            return found
        if found and found.seconds <= self._exact.whole.seconds:
            return found
        both = filter(None, (found, self._exact.searched(budget)))
        return min(both, key=lambda trial: trial.seconds, default=None)

    def _shrunk(self, budget: int) -> Trial | None:
        """Where the engine needs more than the model thought, the model gets that much less."""
        if self.whole.bytes <= budget:
            return self.whole
        room = allowed = budget - self.whole.results
        calls = 0
        for attempt in range(_ATTEMPTS):
            if room < 0 or (choice := self._tiler.within(room)) is None:
                break
            if (trial := self._tried(choice)).bytes <= budget:
                return trial
            # The excess may be one pass's alone, so short tilings are tried in small steps first.
            calls += choice.tiling.calls * choice.route.repeats
            share = 1 if calls < _FEW_CALLS and attempt < 3 else min(allowed / trial.arena, 0.98)
            room = int(choice.tiling.peak * share) - 1
        return None

    @cached_property
    def leanest(self) -> Trial:
        """One byte less is refused."""
        plain = self._exact or self
        choice = plain._tiler.leanest()
        trials = self.whole, plain.whole, plain._tried(choice) if choice else plain.whole
        found = min(trials, key=lambda trial: trial.bytes)
        while leaner := self.searched(found.bytes - 1):
            found = leaner
        return found


def fitted(fitters: Sequence[Fitter], budget: int, beside: int = 0) -> dict[Fitter, Trial]:
    """For programs that run one after another, while `beside` more bytes are held."""
    with _FITTING:
        fitters = sorted(fitters, key=lambda fitter: -fitter.whole.bytes)
        found = [*takewhile(bool, (fitter.searched(budget - beside) for fitter in fitters))]
        if len(found) == len(fitters):
            return {f: trial for f, trial in zip(fitters, found, strict=True) if trial}
        least, trials = 0, {}
        for fitter in fitters:  # the others most likely fit within what the largest needs
            trials[fitter] = fitter.searched(least) or fitter.leanest
            least = max(least, trials[fitter].bytes)
        if least + beside > budget:
            raise BudgetError(budget, least + beside)
        return trials
