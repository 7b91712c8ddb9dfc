"""The rules and layouts that causal video models need."""

import numpy as np
import pytest
from graphs import Maker
from test_rules import assert_same_meaning, work

from dlops.graph import build, compound, interpret, layout, rules, to_program
from dlops.graph.build import apply
from dlops.graph.tiling import tiler


@pytest.fixture
def make():
    return Maker(dtype="bfloat16")


@pytest.mark.parametrize(
    ("frames", "padding", "options", "taps"),
    [
        (1, (2, 0), {}, 1),
        (2, (2, 0), {}, 2),
        (3, (2, 0), {}, 3),
        (1, (1, 1), {}, 1),
        (2, (4, 0), {"dilation": (2, 1, 1)}, 1),
        (2, (2, 0), {"stride": (2, 1, 1)}, 1),
        (1, (2, 2), {}, 3),
    ],
)
def test_taps_that_meet_only_zeros_go(make, frames, padding, options, taps):
    x = build.pad(make.input(1, 2, frames, 3, 3), [padding, (1, 1), (1, 1)])
    (conv,) = work(make, build.conv(x, make.weight(4, 2, 3, 3, 3), **options), expected="Conv")
    assert conv.inputs["weight"].shape[2] == taps


@pytest.mark.parametrize(("picks", "expected"), [((0, 1), ""), ((1, 0), "Concat")])
def test_a_stack_of_slices_in_their_order_is_a_view(make, picks, expected):
    x = make.input("n", 2, 3, 1, 4)
    parts = [build.reshape(build.narrow(x, 1, at, 1), (x.shape[0], 3, 1, 1, 4)) for at in picks]
    work(make, build.concat(parts, 3), expected=expected)


@pytest.mark.parametrize("in_time", [1, 2])
def test_an_upsample_that_spares_the_first_frame_is_folded(make, in_time):
    x = apply("tanh", make.input(1, 64, 3, 2, 3))
    first = build.upsample(build.reshape(build.narrow(x, 2, 0, 1), (1, 64, 2, 3)), 2)
    later = build.upsample(build.narrow(x, 2, 1, 2), (in_time, 2, 2))
    clip = build.concat([build.reshape(first, (1, 64, 1, 4, 6)), later], 2)
    y = build.conv(
        build.pad(clip, [(2, 0), (1, 1), (1, 1)], "replicate"), make.weight(2, 64, 3, 3, 3)
    )
    joined = f"Expression {'Upsample ' * (in_time - 1)}Concat"
    assert work(make, y, expected=f"{joined} Conv")[-1].op.upsample == (1, 2, 2)
    graph = make.graph(y)
    widened = rules.for_whole_runs(graph)
    assert_same_meaning(graph, widened, make.arguments())
    conv = work(make, *widened.outputs, expected=f"Expression {'Concat ' * (2 - in_time)}Pad Conv")[
        -1
    ]
    assert (conv.op.upsample, conv.op.padding) == ((in_time, 2, 2), ((0, 0),) * 3)


def test_a_short_cache_is_filled_up_to_a_history():
    make = Maker()
    clip = build.concat([make.input(1, 2, 1, 3, 3), make.input(1, 2, 4, 3, 3)], 2)
    y = build.conv(build.pad(clip, [(1, 0), (1, 1), (1, 1)]), make.weight(4, 2, 3, 3, 3))
    graph = rules.for_whole_runs(make.graph(y))
    assert_same_meaning(make.graph(y), graph, make.arguments())
    assert work(make, *graph.outputs, expected="Pad Conv")[-1].inputs["history"].shape[2] == 2


def test_a_norm_takes_weights_that_are_inputs(make):
    x, gamma = make.input(1, 4, 3), make.input(4, 1)
    y = apply("mul", apply("mul", build.normalise(x, [1], 1e-3, centred=False), 0.5), 2)
    work(make, apply("silu", apply("add", apply("mul", y, gamma), 0)), expected="AxisNorm")


def test_a_shuffle_that_no_layer_absorbs_is_copied_once():
    make = Maker()
    x = make.conv(make.input(1, 4, 2, 3, 4), 32)
    cells = build.permute(build.reshape(x, (1, 2, 16, 2, 3, 4)), (0, 2, 3, 1, 4, 5))
    graph = make.graph(make.conv(build.reshape(cells, (1, 16, 4, 3, 4)), 16))
    program, arguments = to_program(graph), [x.astype(np.float32) for x in make.arguments()]
    np.testing.assert_allclose(program(*arguments), interpret(graph, *arguments)[0], atol=1e-4)
    steps = program.explain(*arguments).steps
    assert [step.op for step in steps[:3]] == ["conv", "copy", "conv"]
    assert not any(copy.startswith("x") for copy in steps[2].copies)


@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_a_shortcut_that_averages_is_one_pass(make, group):
    cells = compound.space_to_depth(make.input("n", 3, 2, 4, 6), (1, 2, 2))
    grouped = build.reshape(cells, (cells.shape[0], 12 // group, group, 2, 2, 3))
    mean = compound.without_axes(build.mean(grouped, [2]), [2])
    work(make, build.convert(mean, "bfloat16"), expected="Expression" * (group > 1))


def frame(x, at, copies=1):
    return compound.tile(build.narrow(x, 2, at, 1), (1, 1, copies, 1, 1))


@pytest.mark.parametrize("frames", [1, 3, "frames"])
@pytest.mark.parametrize("amounts", [(1, 1), (2, 0), (0, 3)])
def test_repeats_of_the_outer_frames_are_padding(make, frames, amounts):
    x = make.input(1, 2, frames, 3, 3)
    clip = build.concat([frame(x, 0, amounts[0]), x, frame(x, x.shape[2] - 1, amounts[1])], 2)
    (conv,) = work(make, make.conv(clip, padding=(0, 1, 1), taps=1), expected="Conv")
    assert conv.op.padding_mode == ("replicate", "zeros", "zeros")
    assert sum(conv.op.padding[0]) == sum(amounts)


def test_repeats_of_other_frames_are_no_padding(make):
    x, other = make.input(1, 2, 3, 3, 3), make.input(1, 2, 3, 3, 3)
    for parts in (frame(x, 2), x), (x, frame(x, 0)), (frame(other, 0), x):
        work(make, build.concat(parts, 2), expected="Concat")


def on_frames(make, x, filters):
    """As Wan upsamples: with the frames as samples of a 2D layer."""
    batch, channels, frames, *space = x.shape
    images = build.reshape(build.swap_axes(x, 1, 2), (batch * frames, channels, *space))
    y = make.conv(build.upsample(images, 2), filters)
    return build.swap_axes(build.reshape(y, (batch, frames, *y.shape[1:])), 1, 2)


@pytest.mark.parametrize("batch", [1, 2, "n"])
def test_a_layer_on_frames_takes_a_clip_as_its_residual(make, batch):
    y = on_frames(make, make.input(batch, 4, 3, 2, 3), 2)
    (conv,) = work(make, apply("add", y, make.input(batch, 2, 3, 4, 6)), expected="Conv")
    assert conv.op.upsample == (1, 2, 2)
    assert conv.x is make.inputs[0]


@pytest.mark.parametrize("share", [None, 0.6])
def test_a_shortcut_that_repeats_channels_stays_channels_last(share):
    make = Maker()
    x = make.conv(make.input(1, 4, 2, 32, 8), 32)
    twice = build.broadcast_to(build.reshape(x, (1, 32, 1, 2, 32, 8)), (1, 32, 2, 2, 32, 8))
    shortcut = build.depth_to_space(build.reshape(twice, (1, 64, 2, 32, 8)), (1, 2, 2))
    graph = make.graph(make.conv(apply("add", on_frames(make, x, 16), shortcut), 1))
    program, arguments = to_program(graph), [x.astype(np.float32) for x in make.arguments()]
    budget = share and int(share * program.explain(*arguments).peak_bytes)
    result = program(*arguments, memory_budget=budget)
    np.testing.assert_allclose(result, interpret(graph, *arguments)[0], atol=1e-4)
    plain = tiler.spelled_out(rules.optimise(graph))
    orders = layout.memory_orders(plain)
    (residual,) = (node.inputs["residual"] for node in plain.nodes if "residual" in node.inputs)
    assert orders[residual] == layout.channels_last(5)
    assert [node.op.name for node in plain.nodes].count("Arrange") == 1


@pytest.mark.parametrize(("back", "axis"), [((0, 4, 1, 2, 3), 1), ((0, 4, 2, 1, 3), 4)])
def test_a_norm_between_inverse_permutations_runs_along_the_first_axis(make, back, axis):
    last = build.permute(make.input(1, 4, 2, 2, 3), (0, 2, 3, 4, 1))
    scaled = apply("mul", build.normalise(last, [-1], 1e-3, centred=False), make.weight(4))
    (norm,) = work(make, apply("silu", build.permute(scaled, back)), expected="AxisNorm")
    assert norm.op.axis == axis


@pytest.mark.parametrize(("side", "cell"), [(4, (1, 1, 1)), (256, (2, 1, 1))])
def test_a_deep_layer_takes_a_shuffle_only_if_each_cell_fills_a_gpu(make, side, cell):
    y = build.depth_to_space(make.conv(make.input(1, 160, 2, side, side), 64), (2, 1, 1))
    (conv,) = (node for node in rules.optimise(make.graph(y)).nodes if node.op.name == "Conv")
    assert conv.op.depth_to_space == cell
