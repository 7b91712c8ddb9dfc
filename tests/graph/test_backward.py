"""The ops of a backward pass: their rules, and their programs against their meaning."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import Maker
from support import assert_close

from dlops import InvalidTypeError
from dlops.graph import build, gradients, interpret, layout, optimise, to_program
from dlops.graph.build import apply, convert
from dlops.graph.gradients import ChannelSum, DataGradient, WeightGradient
from dlops.graph.movement import View

LAST = (0, 2, 3, 1)


@pytest.fixture
def make():
    return Maker()


def stored(values, node):
    order = node.op.order or range(node.rank)
    return values.transpose(order).astype(node.dtype, order="C").transpose(np.argsort(order))


def check(make, device, *outputs, expected):
    """`expected` names the ops that the program calls."""
    graph = make.graph(*outputs)
    graph = replace(graph, orders=tuple(map(layout.memory_orders(graph).get, outputs)))
    optimised, arguments = optimise(graph), make.arguments(n=3)
    meaning = interpret(graph, *arguments)
    for result, wanted in zip(interpret(optimised, *arguments), meaning, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-9)
    pairs = zip(arguments, graph.inputs, strict=True)
    tensors = [device.put(stored(values, node)) for values, node in pairs]
    program = to_program(graph)
    assert " ".join(step.op for step in program.explain(*tensors).steps) == expected
    results = program(*tensors)
    for result, wanted in zip(results if len(outputs) > 1 else [results], meaning, strict=True):
        assert_close(device.get(result), wanted, magnitude=4 * np.abs(wanted).max())


def weight_gradient(make):
    op = WeightGradient((2, 1), ((1, 1), (0, 0)), (1, 1), 1, (8, 16, 3, 1))
    return op(make.input("n", 16, 6, 5, order=LAST), make.input("n", 8, 3, 5, order=LAST))


def test_a_weights_gradient_is_written_in_the_type_that_is_wanted(device):
    for dtype in ("float16", "float32"):
        make = Maker(dtype="float16")
        rounded = build.swap_axes(convert(weight_gradient(make), "float16"), 0, 1)
        check(make, device, convert(rounded, dtype), expected="conv_backward_weight")


def test_a_linear_layers_gradients(device):
    make = Maker(dtype="float16")
    x, dy = make.input("n", 16), make.input("n", 8)
    dweight = WeightGradient((), (), (), 1, (8, 16))(x, dy)
    check(make, device, dweight, expected="conv_backward_weight")
    dbias = build.reshape(convert(ChannelSum(1)(make.input(20, 8)), "float16"), (1, 8))
    check(make, device, convert(dbias, "float32"), expected="group_norm_stats elementwise")


@pytest.mark.parametrize(
    ("stride", "padding", "expected"),
    [
        (1, (1, 2), "conv"),
        (1, (5, 0), "conv_backward_data elementwise"),
        (2, (1, 2), "conv_backward_data elementwise"),
    ],
)
def test_a_data_gradient_adds_the_other_branchs(make, device, stride, padding, expected):
    other, weight = make.input(2, 4, 9), make.input(8, 4, 3)
    dy = make.input(2, 8, (9 + sum(padding) - 5) // stride + 1)
    dx = DataGradient((stride,), (padding,), (2,), 1, other.shape)(dy, weight)
    check(make, device, apply("add", other, dx), expected=expected)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (gradients.BatchNormGradient(eps=1e-5), "batch"),
        (gradients.GroupNormGradient(eps=1e-5, num_groups=2, activation="silu"), "group"),
        (gradients.LayerNormGradient(eps=1e-5, axis=2), "layer"),
    ],
)
@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,), (1, 0)])
def test_a_norms_gradients_share_one_call(make, device, op, name, wanted):
    x, dy = make.input("n", 4, 8), make.input("n", 4, 8)
    dx = op(x, dy, make.input(x.shape[op.axis]))
    results = (dx.with_options(result=index) for index in wanted)
    check(make, device, *results, expected=f"{name}_norm_backward")


@pytest.mark.parametrize(
    ("rstd", "is_scaled", "more"),
    [(1, False, ""), (1, True, " elementwise"), (2, False, " group_norm_stats elementwise")],
)
def test_a_frozen_norms_gradient_sums_its_channels(make, device, rstd, is_scaled, more):
    op = gradients.BatchNormGradient(eps=0, activation="gelu", frozen_stats=True)
    x, dy = (make.input(2, 8, 3, 5, order=LAST) for _ in range(2))
    statistics = {"mean": build.constant(np.zeros(8)), "rstd": build.constant(np.full(8, rstd))}
    dx = op(x, dy, make.input(8) if is_scaled else None, **statistics)
    images = build.reshape(dx, (2, 8, 15))
    total = ChannelSum(2)(build.swap_axes(images, 1, 2))
    check(make, device, dx, total, expected="batch_norm_backward" + more)


def scale_gradient(shape, order, **options):
    """With a float32 dy, as a scale has under autocast."""
    make = Maker(dtype="bfloat16")
    x = make.input(*shape, order=order)
    make.dtype = "float32"
    dy, weight = make.input(*shape, order=order), make.input(shape[1])
    op = gradients.BatchNormGradient(eps=0, **{"frozen_stats": True} | options)
    return make, op(x, dy, weight, mean=make.input(shape[1]), rstd=make.input(shape[1]))


@pytest.mark.parametrize("order", [LAST, (0, 1, 2, 3)])
@pytest.mark.parametrize("shape", [(3, 40, 5, 8), (2, 13, 7, 3)], ids=str)
def test_a_frozen_norms_gradient_takes_a_wider_dy(device, shape, order):
    make, dx = scale_gradient(shape, order)
    results = (dx.with_options(result=index) for index in range(3))
    check(make, device, *results, expected="batch_norm_backward")


@pytest.mark.parametrize("options", [{"frozen_stats": False}, {"activation": "relu"}])
def test_no_other_gradient_takes_a_wider_dy(options):
    with pytest.raises(InvalidTypeError, match="dy is"):
        scale_gradient((2, 8, 3, 3), LAST, **options)


def test_a_means_gradient_stays_small(make):
    shares = apply("div", build.broadcast_to(make.input(2, 8, 1), (2, 8, 9)), 9)
    nodes = optimise(make.graph(apply("mul", shares, make.input(2, 8, 9)))).nodes
    shapes = [node.shape for node in nodes if node.inputs and not isinstance(node.op, View)]
    assert shapes == [(2, 8, 1), (2, 8, 9)]
