"""Each rule leaves the ops that it should and the same meaning, and holds back where it must."""

import math

import numpy as np
import pytest
from graphs import Maker, random_graph, spelled_norm

from dlops.graph import build, compound, interpret, layers, optimise, pointwise, rules
from dlops.graph.build import apply
from dlops.graph.movement import View


@pytest.fixture
def make():
    return Maker()


def assert_same_meaning(graph, optimised, arguments):
    pairs = zip(interpret(optimised, *arguments), interpret(graph, *arguments), strict=True)
    for result, expected in pairs:
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9, equal_nan=False)
    assert [(n.shape, n.dtype) for n in optimised.outputs] == [
        (n.shape, n.dtype) for n in graph.outputs
    ]


def work(make, *outputs, expected):
    """The nodes that cost time after the rules. `expected` names their ops."""
    graph = make.graph(*outputs)
    optimised = optimise(graph)
    assert_same_meaning(graph, optimised, make.arguments(**dict.fromkeys(make.free_axes(), 3)))
    nodes = [node for node in optimised.nodes if node.inputs and not isinstance(node.op, View)]
    assert " ".join(node.op.name for node in nodes) == expected
    return nodes


def test_weight_norm_and_other_constants_are_evaluated(make):
    v, g = make.weight(4, 3, 3), make.weight(4, 1, 1)
    length = apply("sqrt", apply("mul", build.mean(apply("mul", v, v), [1, 2]), 9))
    weight = apply("mul", v, apply("div", g, length))
    work(make, build.conv(make.input(1, 3, 8), weight), expected="Conv")


def test_what_does_nothing_goes(make):
    x = make.input("n", 3, 4)
    y = build.swap_axes(build.swap_axes(build.pad(x, [(0, 0)]), 1, 2), 1, 2)
    y = build.reshape(build.reshape(apply("mul", 1, y), (-1, 4)), x.shape)
    y = build.concat([build.narrow(y, 1, 0, 0), build.narrow(y, 1, 0, 3)], 1)
    assert optimise(make.graph(apply("div", y, 1))).outputs == (x,)


def test_equal_nodes_are_computed_once(make):
    x, weight = make.input(1, 3, 8), make.weight(2, 3, 3)
    work(make, build.conv(x, weight), build.conv(x, weight), expected="Conv")


def test_a_broadcast_operand_stays_small(make):
    gate = build.broadcast_to(make.input(1, 4), (3, 4))
    (node,) = work(make, apply("mul", make.input(3, 4), gate), expected="Expression")
    assert node.operands[1].shape == (1, 4)


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose", "MatMul"])
def test_batch_norm_and_scales_fold_into_weights(make, layer):
    x = make.input(2, 4, 5)
    if layer == "MatMul":
        y = make.linear(build.reshape(x, (2, 20)), 6)
    else:
        transposed = build.conv_transpose(x, make.weight(4, 3, 2), stride=2, groups=2)
        y = make.conv(x, 6, groups=2) if layer == "Conv" else transposed
    y = apply("div", apply("mul", 0.2, make.batch_norm(y)), make.per_channel(y, centre=1))
    work(make, y, expected=layer)


def test_live_weights_are_not_folded():
    make = Maker(live=1)
    x = make.input(1, 4, 5)
    y = apply("relu", apply("add", make.batch_norm(make.conv(x)), x))
    _, norm = work(make, y, expected="Conv BatchNorm")
    assert (norm.op.activation, norm.inputs["residual"]) == ("relu", x)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_scale_that_float16_weights_cannot_hold_is_not_folded(scale):
    make = Maker(dtype="float16")
    work(make, apply("mul", make.conv(make.input(1, 4, 5)), scale), expected="Conv Expression")


def test_bias_residual_and_activation_join_a_convolution(make):
    x = make.input("n", 4, "h", 5)
    y = apply("add", make.per_channel(x), apply("add", x, make.conv(x)))
    (conv,) = work(make, apply("silu", y), expected="Conv")
    assert (conv.op.activation, conv.inputs["residual"]) == ("silu", x)


def test_nothing_joins_after_an_activation_or_a_shared_result(make):
    x = make.input(1, 4, 5)
    work(make, apply("add", apply("relu", make.conv(x)), x), expected="Conv Expression")
    shared = make.conv(x)
    work(make, apply("relu", shared), shared, expected="Conv Expression")


def test_a_vector_along_another_axis_is_no_bias(make):
    y = apply("add", make.conv(make.input(1, 4, 4)), make.weight(4))
    work(make, y, expected="Conv Expression")


@pytest.mark.parametrize(
    ("floor", "expected"),
    [(1e-12, "AxisNorm"), (2, "AxisNorm"), (1e-30, "Expression Expression")],
)
def test_a_unit_vector_is_an_rms_norm_if_float32_holds_its_floor(make, floor, expected):
    x = make.input(2, 4, 3)
    length = apply("sqrt", compound.total(apply("mul", x, x), [1]))
    y = apply("mul", apply("div", x, apply("max", length, floor)), make.per_channel(x))
    work(make, apply("silu", y), expected=expected)


def test_a_convolution_gives_the_next_norm_its_statistics(make):
    y = layers.GroupNorm(1e-5, 2)(make.conv(make.input(2, 4, 3, 3)))
    conv, stats, norm = work(make, apply("silu", y), expected="Conv Statistics GroupNorm")
    assert (stats.x, norm.inputs["stats"], norm.op.activation) == (conv, stats, "silu")


def test_a_linear_layer_joins_across_reshapes_and_permutes(make):
    x = make.input("n", 4, 3, "w")
    hidden = apply("gelu", make.linear(build.permute(x, (0, 2, 3, 1)), 8))
    y = build.permute(make.linear(hidden, 4), (0, 3, 1, 2))
    y = apply("add", x, apply("mul", y, make.per_channel(y)))
    first, second = work(make, y, expected="MatMul MatMul")
    assert (first.op.activation, first.rank, "residual" in second.inputs) == ("gelu", 4, True)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_pads_and_upsamples_are_absorbed(make, mode):
    padded = build.pad(build.upsample(make.input(1, 2, 3, "w"), (2, 3)), [(0, 1), (2, 1)], mode)
    (conv,) = work(make, make.conv(padded, padding=0), expected="Conv")
    assert (conv.op.padding, conv.op.upsample) == (((0, 1), (2, 1)), (2, 3))


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: build.pad(x, [(1, 1)], value=1.0),
        lambda x: build.pad(x, [(1, 1)], "reflect"),  # before the layer's own zeros
        lambda x: build.pad(x, [(1, 0), (0, 0)]),
    ],
)
def test_a_pad_that_a_convolution_cannot_make_stays(make, pad):
    work(make, make.conv(pad(make.input(1, 2, 4))), expected="Pad Conv")


def test_repeated_elements_are_an_upsample(make):
    def repeated(x, axis):
        spaced = build.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        cells = build.broadcast_to(spaced, (*x.shape[: axis + 1], 2, *x.shape[axis + 1 :]))
        return build.reshape(cells, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))

    x = make.input(1, 2, "h", 3)
    y = build.upsample(repeated(x, 2), (1, 3))
    assert work(make, make.conv(y), expected="Conv")[0].op.upsample == (2, 3)
    assert work(make, make.conv(compound.tile(x, (2, 1))), expected="Conv")[0].op.upsample == (1, 1)


def test_a_causal_concatenation_becomes_history(make):
    history, x = make.input(1, 2, 2, 3, 3), make.input(1, 2, "t", 3, 3)
    padded = build.pad(build.concat([history, x], 2), [(1, 1), (1, 1)], "replicate")
    (conv,) = work(make, make.conv(padded, padding=0), expected="Conv")
    assert (conv.x, conv.inputs["history"]) == (x, history)


@pytest.mark.parametrize("cell", [(2,), (2, 3), (1, 2, 2)])
def test_a_pixel_shuffle_is_absorbed(make, cell):
    y = make.conv(make.input("n", 2, *["w"] * len(cell)), 2 * math.prod(cell))
    (conv,) = work(make, apply("relu", build.depth_to_space(y, cell)), expected="Conv")
    assert conv.op.depth_to_space == cell


def _gelu(x):
    curve = apply("erf", apply("div", x, math.sqrt(2)))
    return apply("mul", apply("mul", x, apply("add", curve, 1)), 0.5)


def _gelu_tanh(x):
    cubic = apply("mul", 0.044715, apply("mul", apply("mul", x, x), x))
    curve = apply("tanh", apply("mul", math.sqrt(2 / math.pi), apply("add", x, cubic)))
    return apply("mul", apply("mul", 0.5, x), apply("add", 1, curve))


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("relu", lambda x: apply("max", 0, x)),
        ("silu", lambda x: apply("mul", x, apply("sigmoid", x))),
        ("sigmoid", lambda x: apply("sigmoid", x)),
        (("leaky_relu", 0.25), lambda x: apply("leaky_relu", x, 0.25)),
        ("relu6", lambda x: compound.clamp(x, 0, 6)),
        ("hardswish", compound.hardswish),
        (
            "hardswish",
            lambda x: apply("div", apply("mul", x, compound.clamp(apply("add", x, 3), 0, 6)), 6),
        ),
        ("gelu", _gelu),
        ("gelu_tanh", _gelu_tanh),
    ],
)
def test_activations_are_recognised_and_joined(make, name, spelled):
    (conv,) = work(make, spelled(make.conv(make.input(1, 2, 4))), expected="Conv")
    assert conv.op.activation == name


@pytest.mark.parametrize("form", ["rsqrt", "sqrt", "reciprocal"])
@pytest.mark.parametrize(
    ("axes", "centred", "norm"),
    [
        ([1], False, layers.AxisNorm(0.01, 1, False, activation="silu")),
        ([1], True, layers.AxisNorm(0.01, 1, True, activation="silu")),
        ([2, 3], True, layers.GroupNorm(0.01, 4, activation="silu")),
        ([1, 2, 3], True, layers.GroupNorm(0.01, 1, activation="silu")),
    ],
)
def test_spelled_norms_are_recognised(form, axes, centred, norm):
    make = Maker(dtype="bfloat16")
    x = make.input("n", 4, 3, "w")
    y = apply("mul", spelled_norm(x, axes, centred=centred, form=form), 2.0)
    y = apply("add", apply("mul", make.per_channel(x), y), make.per_channel(x))
    (node,) = work(make, apply("silu", y), expected=norm.name)
    assert (node.op, node.x) == (norm, x)


def test_other_clamps_and_a_lone_hardswish_are_expressions(make):
    x = make.input(1, 2, 4)
    work(make, compound.clamp(make.conv(x), 0, 5), expected="Conv Expression")
    gate = compound.hardsigmoid(y := make.conv(x), 0.2)
    work(make, apply("mul", y, gate), expected="Conv Expression")
    work(make, compound.hardswish(x), expected="Expression")


@pytest.mark.parametrize(
    ("side", "expected"), [(7, "AvgPool"), (40, "Mean Expression"), ("h", "Mean Expression")]
)
def test_the_mean_of_a_small_image_is_a_pool(side, expected):
    make = Maker(dtype="float16")
    mean = build.mean(make.input("n", 2, side, side), [2, 3])
    work(make, build.convert(mean, "float16"), expected=expected)


@pytest.mark.parametrize("form", ["stack", "gates"])
def test_a_sum_of_a_few_branches_is_one_pass(form):
    make = Maker(dtype="bfloat16")
    if form == "stack":
        x = build.concat([build.with_rank(make.input("n", 4, 3), 4) for _ in range(3)], 0)
    else:
        x = apply("mul", make.input(2, "n", 4, 3), make.input(2, "n", 4, 1))
    total = build.convert(compound.total(x, [0]), "bfloat16")
    work(make, compound.without_axes(total, [0]), expected="Expression")


def test_batch_norm_and_activation_pass_a_concatenation(make):
    x = make.input(2, 4, 5)
    joined = build.concat([make.conv(x, 3, 1), make.conv(x, 5)], 1)
    work(make, apply("leaky_relu", make.batch_norm(joined), 0.1), expected="Conv Conv Concat")
    joined = build.concat([x, make.conv(x, 5)], 1)
    work(make, apply("relu", make.batch_norm(joined)), expected="Conv Concat BatchNorm")


def test_batch_norm_and_activation_pass_a_flattening(make):
    tokens = make.linear(make.input(2, "t", 4), 6)
    y = build.reshape(make.batch_norm(build.reshape(tokens, (-1, 6))), tokens.shape)
    work(make, compound.hardswish(y), expected="MatMul")
    pixels = build.reshape(make.conv(make.input(2, 4, 3, 5)), (2, 4, 15))
    work(make, apply("gelu", build.swap_axes(pixels, 1, 2)), expected="Conv")


@pytest.mark.parametrize(("padding", "expected"), [(0, "Conv"), (1, "BatchNorm Conv")])
def test_batch_norm_folds_into_the_next_layer_unless_that_pads(make, padding, expected):
    x = make.batch_norm(make.input(2, 4, 5))
    work(make, apply("relu", make.conv(x, 6, groups=2, padding=padding)), expected=expected)


def test_batch_norm_of_a_large_mean_stays_before_the_next_layer(make):
    mean, var = make.weight(4, centre=50), make.weight(4, scale=0.5, centre=1)
    x = layers.BatchNorm(1e-5)(make.input(2, 4, 5), mean, var)
    work(make, make.conv(x, padding=0), expected="BatchNorm Conv")


def test_a_shuffle_into_a_few_channels_stays_a_copy(make):
    y = build.depth_to_space(make.conv(make.input(1, 32, 2, 2), 12), 2)
    assert work(make, y, expected="Conv")[0].op.depth_to_space == (1, 1)


def test_a_detour_through_float32_goes():
    make = Maker(dtype="bfloat16")
    wide = build.convert(make.input(1, 4, 3), "float32")
    narrow = build.convert(build.upsample(build.swap_axes(wide, 1, 2), 2), "bfloat16")
    work(make, make.conv(narrow), expected="Conv")


def test_a_norm_of_the_last_of_three_axes_suits_what_it_follows(make):
    tokens = apply("mul", build.normalise(make.input(2, 3, 4), [2], 1e-5), make.weight(4))
    work(make, tokens, expected="AxisNorm")
    audio = build.normalise(make.conv(make.input(2, 3, 4)), [2], 1e-5)
    work(make, apply("mul", audio, make.per_channel(audio)), expected="Conv Statistics GroupNorm")


def test_the_mean_of_another_tensor_makes_no_norm(make):
    x, other = make.input(2, 9), make.input(2, 9)
    y = apply("mul", x, apply("rsqrt", build.mean(apply("mul", other, other), [1])))
    work(make, y, expected="Expression Mean Expression Expression")


def test_a_group_norm_is_recognised_between_reshapes(make):
    x = make.input("n", 6, 3, "w")
    rows = layers.GroupNorm(1e-5, 2)(build.reshape(x, (x.shape[0], 2, -1)), make.weight(2))
    y = apply("mul", build.reshape(rows, x.shape), make.per_channel(x))
    assert work(make, y, expected="GroupNorm")[0].x is x


def test_softmax_takes_a_positive_scale(make):
    x = make.input(2, 5)
    assert work(make, build.softmax(apply("mul", x, 3), 1), expected="Softmax")[0].op.scale == 3
    work(make, build.softmax(apply("mul", x, -3), 1), expected="Expression Softmax")


def test_odd_channels_are_padded_once():
    make = Maker(dtype="float16")
    y = make.conv(apply("silu", make.conv(make.conv(make.input(1, 3, 4), 20), 12)), 3)
    assert [conv.shape[1] for conv in work(make, y, expected="Conv Conv Conv")] == [24, 16, 3]


def test_a_dense_blocks_concatenations_nest(make):
    maps = [make.input(1, 2, 4)]
    for _ in range(3):
        maps.append(make.conv(build.concat(maps, 1), 2))
    nodes = work(make, maps[-1], expected="Conv Concat Conv Concat Conv")
    assert nodes[3].operands == (nodes[1], nodes[2])


def test_functions_fuse_into_expressions_that_one_launch_holds(make):
    terms = [make.input(2, 3) for _ in range(6)]
    total = terms[0]
    for term in terms[1:]:
        total = apply("add", apply("tanh", total), apply("mul", term, apply("abs", term)))
    for node in work(make, total, expected="Expression Expression"):
        assert len(node.inputs) <= pointwise.MAX_TENSORS
        assert len(node.op.steps) <= pointwise.MAX_STEPS


def test_a_layer_takes_a_float32_bias_as_it_is(make):
    x, weight, bias = (
        build.convert(make.input(*s), "float16") for s in [(1, 3, 8), (2, 3, 3), (2,)]
    )
    *_, conv = work(make, build.conv(x, weight, bias), expected="Expression Expression Conv")
    assert conv.inputs["bias"].dtype == "float32"


def test_a_rounding_that_the_model_asks_for_stays(make):
    rounded = build.convert(apply("exp", make.input(4)), "float16")
    nodes = work(make, build.convert(rounded, "float32"), expected="Expression Expression")
    assert nodes[0].dtype == "float16"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_random_graphs_mean_the_same_without_the_rules(dtype, monkeypatch):
    fired = set()

    def watched(rule):
        def call(node, alone):
            if (result := rule(node, alone)) is not None:
                fired.add(rule.__name__)
                assert (result.shape, result.dtype) == (node.shape, node.dtype), rule
            return result

        return call

    phases = [tuple(map(watched, phase)) for phase in rules.PHASES]
    monkeypatch.setattr(rules, "PHASES", phases)
    for seed in range(80):
        graph, arguments = random_graph(seed + 1000 * (dtype == "bfloat16"), dtype)
        assert_same_meaning(graph, optimise(graph), arguments)
    assert len(fired) >= 14, fired
