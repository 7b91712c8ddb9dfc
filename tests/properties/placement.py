"""Gives a case's tensors their layouts and their views, with NaN in every gap and around each."""

import numpy as np
from support import canaried

import dlops
from dlops.reference.arrays import Axes

IMAGES = ("x", "dy", "residual", "history")
GUARD = 64  # elements before and after each tensor
STYLES = ("channels_last", "channels_first", "scrambled")


def _view(draw, array, style):
    """A copy of `array`. The first two styles keep the vectors along the inner axis aligned."""
    rank = array.ndim
    order, steps, margins = list(range(rank)), [1] * rank, [0] * rank
    if style == "scrambled":
        order = draw.sample(order, rank) if draw.chance(0.6) else [0, *order[2:], 1][:rank]
        steps = draw.each(rank, [1, 1, 1, 1, 1, -1, 2, -2])
        margins = draw.each(rank, [0, 0, 1])
    else:
        if style == "filters_last":
            order = [*order[2:], 1, 0]
        elif style == "channels_last" and rank > 1:
            order = [0, *order[2:], 1]
        if draw.chance(0.4):
            margins = list(draw.each(rank, [0, 0, 1]))
            steps = list(draw.each(rank, [1] * 9 + [2, 2, -1]))
            margins[order[-1]], steps[order[-1]] = draw.pick([0, 8]), 1
    # A broadcast axis is stored once.
    stored = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    spread = [size * abs(step) for size, step in zip(stored.shape, steps, strict=True)]
    whole = canaried(np.full(spread, np.nan, array.dtype), order, margins)
    view = whole[tuple(slice(None, None, step) for step in steps)]
    view[...] = stored
    return view if stored.shape == array.shape else np.broadcast_to(view, array.shape)


def _guarded(view, before, after):
    """The same view of new memory, with NaN before its lowest element and after its highest."""
    low, high = np.lib.array_utils.byte_bounds(view)
    size = view.itemsize
    memory = np.full(before + (high - low) // size + after, np.nan, view.dtype)
    offset = before * size + view.ctypes.data - low
    moved = np.ndarray(view.shape, view.dtype, memory, offset, view.strides)
    moved[...] = view
    return moved


class _Layout:
    """A random naming of the axes of images, or of filters."""

    def __init__(self, draw, leading, rank, groups, unbatched=False):
        self.groups = groups if groups and draw.chance(0.25) else 0
        plain = leading + "DHW"[3 - rank :]
        self.grouped_axis = plain.index("O" if "O" in plain else "C")
        self.split = (
            plain[: self.grouped_axis] + "G" * bool(self.groups) + plain[self.grouped_axis :]
        )
        self.unbatched = unbatched and draw.chance(0.3)
        self.split = self.split[self.unbatched :]
        usual = self.split.replace("C", "") + "C" * ("C" in self.split)
        shuffled = "".join(draw.sample(self.split, len(self.split)))
        self.letters = draw.pick([self.split, self.split, usual, shuffled])
        self.text = (
            None if self.letters == plain else draw.pick([str.upper, str.lower])(self.letters)
        )

    def named(self, array):
        """A view of a plain array."""
        shape, at = list(array.shape), self.grouped_axis
        if self.groups:
            shape[at : at + 1] = self.groups, shape[at] // self.groups
        split = array.reshape(shape[self.unbatched :])
        return split.transpose([self.split.index(letter) for letter in self.letters])

    def plain(self, array):
        axes = Axes.of_weight if "O" in self.letters else Axes.of_image
        return axes(self.letters, array.ndim).to_plain(array).astype(array.dtype)


class Placement:
    """The case's call in NumPy arrays."""

    def __init__(self, draw, case):
        self.case, self._draw = case, draw
        self._style = draw.pick(["channels_last"] * 4 + ["channels_first"] * 2 + ["mixed"] * 2)
        self.layouts = self._layouts()
        self.arguments = {name: self._argument(name, v) for name, v in case.arguments.items()}
        for kind, keyword in (("image", "layout"), ("filter", "weight_layout")):
            if kind in self.layouts:
                self.arguments[keyword] = self.layouts[kind].text
        self.out = [self._out(result) for result in case.results if not result.updates]
        # The written tensor must not overlap itself, as a broadcast one does.
        writable = [
            name
            for name in case.may_overwrite
            if case.arguments.get(name) is not None and all(case.arguments[name].strides)
        ]
        self.overwritten = draw.pick(writable) if writable and draw.chance(0.2) else None

    def _layouts(self):
        draw, case = self._draw, self.case
        if case.op in ("copy", "merge_stats"):
            return {}
        image = next(case.arguments[name] for name in IMAGES if name in case.arguments)
        rank, is_conv = image.ndim - 2, "conv" in case.op
        layouts = {"image": _Layout(draw, "NC", rank, case.groups, is_conv and len(image) == 1)}
        if is_conv:
            layouts["filter"] = _Layout(draw, "OI", rank, case.arguments["groups"])
        return layouts

    def _argument(self, name, value):
        if name in ("input_shape", "weight_shape"):
            layout = self.layouts["image" if name == "input_shape" else "filter"]
            return layout.named(np.empty(value, bool)).shape
        if name == "parts":
            return [self._placed(part, "table") for part in value]
        if not isinstance(value, np.ndarray):
            return value
        is_filter = name == "weight" and value.ndim > 1
        return self._placed(
            value, "image" if name in IMAGES else "filter" if is_filter else "table"
        )

    def _out(self, result):
        """None leaves the result to dlops. A copy converts only to the type of a given `out`."""
        if self.case.op != "copy" and self._draw.chance(0.15):
            return None
        return self._placed(np.full(result.values.shape, np.nan, result.dtype), result.kind)

    def _placed(self, array, kind):
        draw, style = self._draw, self._style
        named = self.layouts[kind].named if kind in self.layouts else lambda array: array
        if array.size == 0:
            return named(array)
        if style == "mixed" or draw.chance(0.05):
            style = draw.pick(STYLES)
        elif kind == "filter":
            style = draw.pick(["channels_last", "channels_last", "filters_last", "channels_first"])
        elif kind == "table":
            style = draw.pick(["channels_first", "channels_first", "scrambled"])
        if style != "scrambled":
            return _guarded(named(_view(draw, array, style)), GUARD, GUARD)
        view = _view(draw, named(array), style)  # a G axis too may lie anywhere
        return _guarded(view, GUARD + draw.randrange(8), GUARD)

    def on(self, device):
        return _OnDevice(self, device)

    def __str__(self):
        def text(value):
            if isinstance(value, np.ndarray):
                strides = tuple(stride // value.itemsize for stride in value.strides)
                return f"{value.dtype} {value.shape} with strides {strides}"
            return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else repr(value)

        given = {**self.arguments, "out": self.overwritten or self.out}
        lines = [f"  {name}: {text(value)}" for name, value in given.items() if value is not None]
        return "\n".join([self.case.op, *lines])


class _OnDevice:
    def __init__(self, placement, device):
        self._placement, self._device = placement, device
        self._written = [result.updates for result in placement.case.results if result.updates]
        self._written += [placement.overwritten] if placement.overwritten else []
        self._arguments = device.put_all(placement.arguments)
        self._out = device.put_all(placement.out)
        self._has_run = False

    def keywords(self):
        out, overwritten = list(self._out), self._placement.overwritten
        if overwritten:
            out[0] = self._arguments[overwritten]
        return self._arguments | {"out": out[0] if len(out) == 1 else tuple(out)}

    def run(self, kernel):
        """The results with plain axes, once the canaries around them are checked."""
        placement = self._placement
        if self._has_run:
            self._out = self._device.put_all(placement.out)
            self._arguments |= {
                name: self._device.put(placement.arguments[name]) for name in self._written
            }
        self._has_run = True
        options = {"kernel": kernel} if kernel else {}
        returned = getattr(dlops, placement.case.op)(**self.keywords(), **options)
        returned = iter(returned if isinstance(returned, tuple) else [returned])
        results = []
        for result in placement.case.results:
            tensor = self._arguments[result.updates] if result.updates else next(returned)
            array, layout = self._device.get(tensor), placement.layouts.get(result.kind)
            results.append(layout.plain(array) if layout else array)
        assert next(returned, None) is None, "there is a result too many"
        return results

    def assert_inputs_untouched(self):
        for name, value in self._arguments.items():
            for tensor in value if isinstance(value, list) else [value]:
                if isinstance(tensor, dlops.Tensor) and name not in self._written:
                    assert self._device.is_untouched(tensor), f"{name} was written"
