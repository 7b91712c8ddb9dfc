"""Winograd's algorithms on GPUs: any view, the epilogue, the norm before it, range and strips."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from conftest import REAL, open_device
from pretrained import pretrained_layers
from support import DTYPES, accepting, canaried, channels_last, require_targets

import dlops
from dlops import reference
from dlops.calls.dispatch import call
from dlops.ops.fused import FUSED_CONV
from dlops.schema import options as parse
from dlops.schema.op import OPS

BF16, F16 = DTYPES["bfloat16"], DTYPES["float16"]
# The bounds of the relative error that the manual states.
BOUNDS = {BF16: 2.9e-3, F16: 2.2e-3}
SUFFIXES = {BF16: "bf16", F16: "f16"}
ROWS = "winograd_rows_128x144_pair", "winograd_rows_96x128_pair"
CAUSAL = [(2, 0), (1, 1), (1, 1)]


# Both wave sizes, and both types of product. test_every_instance has the other families.
_MODELLED = (
    *((arch, "winograd") for arch in ("gfx1100", "gfx90a", "sm_90a")),
    *(("sm_90a", label) for label in ROWS),
)


@pytest.fixture(
    params=[
        *(pytest.param(each, marks=pytest.mark.model) for each in _MODELLED),
        *(
            pytest.param((real.values[0], label), marks=real.marks)
            for real in REAL
            for label in ("winograd", *ROWS)
        ),
    ],
    ids="-".join,
)
def card(request):
    """A device, whose `kernels` name the instance under test for each type."""
    name, label = request.param
    device = open_device(name)
    if label in ROWS and device.arch != "sm_90a":
        pytest.skip("F(4, 3) needs a Hopper card")
    device.kernels = {dtype: f"{label}_{suffix}" for dtype, suffix in SUFFIXES.items()}
    yield device
    device.forget_uploads()


def image(rng, shape, dtype=BF16, scale=1.0):
    """Cropped from NaN, with its pixels aligned."""
    margin = [8 * (axis == 1) or 1 for axis in range(len(shape))]
    values = (rng.standard_normal(shape) * scale).astype(dtype)
    return canaried(values, channels_last(len(shape)), margin)


def layer(rng, x, filters, frames=(), dtype=BF16):
    shape = (filters, x[1], *frames, 3, 3)
    weight = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return {"x": image(rng, x, dtype), "weight": weight.astype(dtype), "padding": 1}


def error_of(actual, expected, axis=None):
    difference = np.asarray(actual, np.float64) - expected
    return np.sqrt((difference**2).sum(axis) / (expected**2).sum(axis))


def run(card, op, arguments):
    """The results, which are written into crops of NaN, and the reference's."""
    expected = getattr(reference, op)(**arguments)
    expected = expected if isinstance(expected, tuple) else (expected,)
    dtype = arguments["weight"].dtype
    outs = [image(np.random.default_rng(0), expected[0].shape, dtype, np.nan)]
    outs += [np.full(each.shape, np.nan, np.float32) for each in expected[1:]]
    outs = card.put_all(outs)
    getattr(dlops, op)(
        **card.put_all(arguments),
        out=tuple(outs) if len(outs) > 1 else outs[0],
        precision="fast",
        kernel=card.kernels[dtype],
    )
    return [card.get(out) for out in outs], expected


def check(card, op, arguments):
    (y, *stats), (expected, *_) = run(card, op, arguments)
    assert error_of(y, expected) <= BOUNDS[y.dtype]
    assert np.abs(y - expected).max() <= 2**-6 * np.abs(expected).max()
    for found in stats:
        frames = arguments.get("per_frame", False)
        wanted = reference.group_norm_stats(y, arguments["stats_groups"], per_frame=frames)
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


LAYERS = {
    "one_pixel": ((3, 16, 1, 1), 16, (), {}),
    "valid": ((1, 24, 11, 23), 40, (), {"padding": 0}),
    "odd_channels": ((2, 19, 6, 7), 21, (), {"activation": "gelu"}),
    "uneven": ((1, 16, 5, 9), 16, (), {"padding": [(0, 3), (5, 1)]}),
    "reflect": ((1, 32, 9, 6), 16, (), {"padding": 2, "padding_mode": "reflect"}),
    "circular": ((1, 16, 7, 8), 16, (), {"padding_mode": "circular"}),
    "video": ((2, 16, 3, 5, 6), 24, (3,), {"activation": "silu"}),
    "one_causal_frame": ((1, 16, 1, 5, 6), 16, (3,), {"padding": CAUSAL}),
    "replicate": ((1, 16, 2, 6, 5), 16, (3,), {"padding": CAUSAL, "padding_mode": "replicate"}),
    "frames_of_zeros": ((1, 16, 1, 4, 4), 16, (3,), {"padding": [(4, 3), (1, 1), (1, 1)]}),
    "frame_by_frame": ((1, 16, 3, 4, 9), 16, (1,), {"padding": (0, 1, 1)}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_its_epilogue(card, name):
    rng, (x, filters, frames, options) = np.random.default_rng(0), LAYERS[name]
    arguments = layer(rng, x, filters, frames) | options
    shape = reference.conv(**arguments).shape
    arguments |= {"bias": rng.standard_normal(filters).astype(BF16), "residual": image(rng, shape)}
    check(card, "conv", arguments)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_channels_first_and_reversed_views(card, dtype):
    arguments = layer(np.random.default_rng(0), (2, 24, 9, 10), 16, dtype=dtype)
    check(card, "conv", arguments | {"x": np.ascontiguousarray(arguments["x"])})
    flipped = {name: arguments[name][::-1, :, ::-1, ::-1] for name in ("x", "weight")}
    check(card, "conv", arguments | flipped)


def test_history(card):
    rng = np.random.default_rng(0)
    arguments = layer(rng, (2, 16, 1, 5, 6), 16, (3,)) | {"padding": CAUSAL}
    check(card, "conv", arguments | {"history": image(rng, (2, 16, 2, 5, 6), scale=1e5)})


@pytest.mark.parametrize(("frames", "padding"), [((), 1), ((), 4), ((3,), CAUSAL)])
def test_backward_data(card, frames, padding):
    rng, shape = np.random.default_rng(0), (2, 24, *frames, 7, 9)
    forward = layer(rng, shape, 16, frames) | {"padding": padding}
    dy = image(rng, reference.conv(**forward).shape)
    weight = canaried(forward["weight"], channels_last(len(shape)), 0)
    arguments = {"dy": dy, "weight": weight, "input_shape": shape, "padding": padding}
    check(card, "conv_backward_data", arguments)


def normalised(rng, arguments, groups, per_frame=False):
    x = arguments["x"]
    stats = reference.group_norm_stats(x, groups, per_frame=per_frame).astype(np.float32)
    weight, bias = rng.standard_normal((2, x.shape[1])).astype(np.float32)
    norm = {"norm_weight": weight, "norm_bias": bias, "norm_activation": "silu"}
    return arguments | norm | {"norm_stats": stats, "per_frame": per_frame}


@pytest.mark.parametrize(
    ("x", "frames", "per_frame"),
    [((2, 40, 9, 14), (), False), ((2, 25, 3, 5, 6), (3,), False), ((2, 20, 2, 5, 6), (3,), True)],
)
def test_a_norm_before_and_statistics_after(card, x, frames, per_frame):
    rng = np.random.default_rng(0)
    arguments = normalised(rng, layer(rng, x, 24, frames), 5, per_frame)
    check(card, "fused_conv", arguments | {"stats_groups": 3, "bias": np.full(24, 2, BF16)})


def test_after_a_norm_it_is_as_accurate_as_the_direct_sum(card):
    rng = np.random.default_rng(0)
    arguments = normalised(rng, layer(rng, (1, 64, 16, 16), 32), 8)
    (fast,), (expected,) = run(card, "fused_conv", arguments)
    direct = card.get(dlops.fused_conv(**card.put_all(arguments)))
    assert error_of(fast, expected) <= 1.02 * error_of(direct, expected)


@pytest.mark.parametrize(
    ("channels", "kernel"),
    [(19, None), (96, None), (160, None), (328, None), (384, None), (19, "composed")],
)
def test_an_rms_norm_before_leaves_the_history_alone(card, channels, kernel):
    """Programs and C ask for this norm; `fused_conv` has no option for it."""
    rng, eps, floor = np.random.default_rng(0), 1e-3, 0.25
    arguments = layer(rng, (2, channels, 2, 3, 5), 16, (3,)) | {"padding": CAUSAL}
    arguments["history"] = image(rng, (2, channels, 2, 3, 5))
    x = arguments["x"]
    x *= np.array([0, 0.1, 1, 10, 1e6]).astype(BF16)
    gain = rng.standard_normal(channels).astype(np.float32)
    squares = np.maximum((x.astype(float) ** 2).mean(1, keepdims=True), floor)
    y = x.astype(float) / np.sqrt(squares + eps) * gain.reshape(-1, 1, 1, 1)
    expected = reference.conv(**arguments | {"x": y / (1 + np.exp(-y))})

    real = parse.scalar(parse.real, 0.0)
    added = {"rms_input": parse.FLAG, "rms_eps": real, "rms_floor": real}
    with mock.patch.dict(OPS):
        op = replace(FUSED_CONV, options=FUSED_CONV.options | added)

    def with_rms(_, inputs, options, *rest):
        return call(op, inputs, (*options, True, eps, floor), *rest)

    arguments |= {"norm_weight": gain, "norm_activation": "silu"}
    arguments["kernel"] = kernel or card.kernels[BF16]
    with mock.patch("dlops.ops.fused.call", with_rms):
        result = dlops.fused_conv(**card.put_all(arguments), precision="fast")
    assert error_of(card.get(result), expected) <= BOUNDS[BF16]


@pytest.mark.parametrize("filters", [72, 200])
def test_blocks_that_take_several_tiles(card, filters):
    rng = np.random.default_rng(0)
    arguments = normalised(rng, layer(rng, (1, 32, 50, 83), filters), 4) | {"stats_groups": 2}
    check(card, "fused_conv", arguments | {"residual": image(rng, (1, filters, 50, 83))})


def test_the_layers_of_a_pretrained_resnet50(card):
    for x, weight in pretrained_layers():
        middle = slice(x.shape[2] // 2 - 3, x.shape[2] // 2 + 4)
        arguments = {"x": x[:, :, middle, middle], "weight": weight[:: len(weight) // 16]}
        check(card, "conv", {name: each.astype(BF16) for name, each in arguments.items()})


# A plan is cached by its shapes, so each limit has its own.
@pytest.mark.parametrize(
    ("limit", "x"),
    [(1 << 17, (2, 16, 3, 3, 7)), (1 << 19, (1, 16, 3, 9, 6)), (1 << 20, (5, 16, 2, 5, 6))],
)
def test_strips_cut_every_axis(card, monkeypatch, limit, x):
    monkeypatch.setenv("DLOPS_OFFSET_LIMIT", str(limit >> 3 * ("rows" in card.kernels[BF16])))
    rng = np.random.default_rng(limit)
    arguments = normalised(rng, layer(rng, x, 16, (3,)), 2) | {"stats_groups": 2}
    plan = dlops.explain(
        dlops.fused_conv, **card.put_all(arguments), precision="fast", kernel=card.kernels[BF16]
    )
    assert plan.launches >= 8  # the filters, the statistics, and two or three for each strip
    check(card, "fused_conv", arguments | {"residual": image(rng, x)})


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6, 1e30])
def test_each_sample_and_filter_has_its_own_scale(card, size):
    rng = np.random.default_rng(0)
    arguments = layer(rng, (2, 32, 12, 12), 16)
    arguments["x"][0] *= BF16.type(size)
    arguments["weight"] *= np.logspace(-6, 4, 16).reshape(-1, 1, 1, 1).astype(BF16)
    (y,), (expected,) = run(card, "conv", arguments)
    assert error_of(y, expected, axis=(2, 3)).max() <= 1.4 * BOUNDS[BF16]


@pytest.mark.parametrize("with_norm", [False, True])
def test_channels_whose_sizes_differ_a_thousandfold(card, with_norm):
    """The weights make up for it, so that the small channels count as much as the large."""
    rng, sizes = np.random.default_rng(0), np.resize([1, 1e-3], 128)
    arguments = layer(rng, (1, 128, 2, 8, 8), 16, (3,))
    arguments["weight"] = (arguments["weight"] / sizes.reshape(-1, 1, 1, 1)).astype(BF16)
    if with_norm:
        arguments = normalised(rng, arguments, 4) | {"norm_weight": sizes.astype(np.float32)}
        arguments["norm_bias"] = None
    else:
        arguments["x"] *= sizes.reshape(-1, 1, 1, 1).astype(BF16)
    check(card, "fused_conv", arguments)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_worst_input_does_not_overflow(card, dtype):
    """Signs that make one position as large as it can be, in every channel, just below a unit."""
    signs = np.array([1, -1, -1, 1, 1, 1])
    x = np.broadcast_to(np.outer(signs, signs) * 1.99, (1, 256, 6, 6)).astype(dtype)
    for size in np.linspace(0.5, 1, 5) / 16:
        weight = np.full((16, 256, 3, 3), size, dtype)
        (y,), (expected,) = run(card, "conv", {"x": x, "weight": weight})
        assert error_of(y, expected) <= 0.02  # here every channel rounds in the same direction


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_stays_within_its_tiles(card, value):
    arguments = layer(np.random.default_rng(0), (2, 16, 16, 20), 16)
    arguments["x"][0, 3, 4, 0] = value
    with np.errstate(invalid="ignore"):
        (y,), (expected,) = run(card, "conv", arguments)
    assert not np.isfinite(y[~np.isfinite(expected)].astype(float)).any()
    y[0, :, :8, :4] = expected[0, :, :8, :4] = 0
    assert error_of(y, expected) <= BOUNDS[BF16]


def test_the_result_may_replace_the_residual(card):
    rng = np.random.default_rng(0)
    arguments = normalised(rng, layer(rng, (2, 32, 21, 45), 32), 4)
    arguments = card.put_all(arguments | {"residual": image(rng, (2, 32, 21, 45))})
    arguments |= {"precision": "fast", "kernel": card.kernels[BF16]}
    apart = card.get(dlops.fused_conv(**arguments))
    dlops.fused_conv(**arguments, out=arguments["residual"])
    assert np.array_equal(card.get(arguments["residual"]), apart)


def test_prepared_weights_give_the_same_bits(card):
    arguments = card.put_all(layer(np.random.default_rng(0), (1, 32, 9, 9), 24))
    options = {"precision": "fast", "kernel": card.kernels[BF16]}
    plain = card.get(dlops.conv(**arguments, **options))
    prepared = dlops.prepare_weights(dlops.conv, **arguments, **options)
    assert np.array_equal(card.get(prepared(arguments["x"])), plain)


def wide_layer(channels, height, width):
    shapes = (1, 6, height, width, channels), (channels, 3, 3, 3, channels)
    x, weight = (np.moveaxis(np.empty(shape, BF16), -1, 1) for shape in shapes)
    return {"x": x, "weight": weight, "padding": (0, 1, 1)}


@pytest.mark.parametrize("arch", ["sm_90a", "gfx1100", "gfx942"])
def test_only_a_fast_call_takes_it_and_its_scratch_is_bounded(arch):
    require_targets(arch)
    call = wide_layer(512, 176, 320) | {"arch": arch}
    assert not any("winograd" in name for name in accepting(dlops.conv, **call))
    plan = dlops.explain(dlops.conv, **call, precision="fast")
    assert plan.kernel == "winograd_bf16"
    assert 64 << 20 < plan.workspace_bytes <= 256 << 20


@pytest.mark.parametrize(
    ("x", "filters", "padding"),
    [
        ((1 << 17, 16, 1, 4, 4), 16, 1),
        ((1, 16, 1 << 20, 1, 1), 16, 1),
        ((1, 16, 1, 1, 1 << 28), 16, 1),
        ((1, 128, 1, 8192, 8192), 128, 1),
        ((1, 1 << 20, 1, 4, 4), 16, 1),
        ((1, 16, 1, 4, 4), 1 << 22, 1),
        ((1, 16, 1, 1, 1), 16, [(1, 1), (1, 1), (1 << 30, 0)]),
    ],
)
@pytest.mark.parametrize("arch", ["gfx1100", "sm_90a"])
def test_a_huge_call_is_planned_or_declined(x, filters, padding, arch):
    require_targets(arch)
    x, weight = (np.broadcast_to(BF16.type(0), each) for each in (x, (filters, x[1], 3, 3, 3)))
    options = {"padding": padding, "precision": "fast", "arch": arch}
    candidates = dlops.candidates(dlops.conv, x, weight, **options)
    found = [each for each in candidates if "winograd" in each.kernel]
    assert found
    assert all(each.declined or 0 < each.estimated_seconds < 100 for each in found)
