"""A norm joins the wide convolution that reads it, which may then run as Winograd."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import REAL, RUNTIMES, open_device
from graphs import Maker
from support import DTYPES, require_targets

from dlops.graph import build, interpret, layers, optimise, to_program
from dlops.graph.build import apply
from dlops.graph.precision import TF32
from dlops.graph.rules import absorb, winograd
from dlops.graph.tiling import fitting

CAUSAL = [(2, 0), (1, 1), (1, 1)]


def group_norm(make, x):
    affine = (make.weight(x.shape[1], centre=centre) for centre in (1, 0))
    return apply("silu", layers.GroupNorm(1e-5, 4)(x, *affine))


def rms_norm(make, x):
    norm = layers.AxisNorm(0.0, 1, False, floor=1e-4)(x, make.weight(x.shape[1], centre=1))
    return apply("silu", norm)


def two_image_layers(make, channels, size):
    x = make.input(2, channels, size, size + 1)
    hidden = make.conv(group_norm(make, x))
    return [apply("add", make.conv(group_norm(make, hidden)), x)]


def replicated_video(make, channels, size):
    x = group_norm(make, make.input(1, channels, 3, size, size))
    return [make.conv(build.pad(x, CAUSAL, "replicate"), padding=0)]


def cached_video(make, channels, size):
    """As Wan's layers: the last two normalised frames are the next chunk's history."""
    x = rms_norm(make, make.input(1, channels, 3, size, size))
    joined = build.concat([make.input(1, channels, 2, size, size), x], 2)
    return [make.conv(joined, padding=(0, 1, 1)), build.narrow(x, 2, 1, 2)]


def framed_video(make, channels, size):
    """As LTX-2's layers: a norm of the last axis, between repeats of the outer frames."""
    last = build.permute(make.input(1, channels, 3, size, size), (0, 2, 3, 4, 1))
    x = build.permute(build.normalise(last, [-1], 1e-4, centred=False), (0, 4, 1, 2, 3))
    x = apply("silu", x)
    clip = build.concat([build.narrow(x, 2, 0, 1), x, build.narrow(x, 2, 2, 1)], 2)
    return [make.conv(build.pad(clip, [(1, 1), (1, 1)], "reflect"), padding=0)]


MODELS = (two_image_layers, replicated_video, cached_video, framed_video)


def graph_of(model, channels, size, dtype="bfloat16"):
    make = Maker(dtype=dtype)
    return make, make.graph(*model(make, channels, size))


def convs_of(program, make, arch=None):
    inputs = [np.empty(node.shape, DTYPES[node.dtype]) for node in make.inputs]
    return [step for step in program.explain(*inputs, arch=arch).steps if "conv" in step.op]


@pytest.fixture
def narrow_counts_as_wide(monkeypatch):
    monkeypatch.setattr(winograd, "_LEAST_INTENSITY", 1)


@pytest.mark.parametrize("model", MODELS)
def test_the_joined_graph_means_the_same(narrow_counts_as_wide, model):
    make, graph = graph_of(model, 8, 5)
    new = winograd.join_norms(optimised := optimise(graph), ("bfloat16",))
    joined = replace(optimised, outputs=tuple(new[node] for node in optimised.outputs))
    convs = [node.op for node in joined.nodes if isinstance(node.op, layers.Conv)]
    assert {type(op) for op in convs} == {layers.NormalisedConv}
    # Only the cached frames are normalised on their own.
    alone = [node.shape[2] for node in joined.nodes if isinstance(node.op, layers.Norm)]
    assert alone == [2] * (model is cached_video)
    arguments = make.arguments()
    for pair in zip(interpret(joined, *arguments), interpret(graph, *arguments), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["cpu", pytest.param("gfx1100", marks=pytest.mark.model), *REAL])
@pytest.mark.parametrize("model", MODELS)
def test_it_is_as_accurate_as_the_exact_program(narrow_counts_as_wide, name, model):
    # Only a real card can run layers so large that Winograd is chosen.
    size = (384, 40) if name in RUNTIMES.values() else (16, 5)
    device, (make, graph) = open_device(name), graph_of(model, *size)
    arguments = make.arguments()
    inputs = [device.put(each.astype(DTYPES["bfloat16"])) for each in arguments]
    errors = []
    for precision in None, "exact":
        results = to_program(graph, precision=precision)(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        pairs = zip(results, interpret(graph, *arguments), strict=True)
        errors.append([np.linalg.norm(device.get(y).astype(float) - want) for y, want in pairs])
    # Cached frames arrive rounded, so the exact program adds less error of its own.
    assert np.all(np.divide(*errors) <= (1.2 if model is cached_video else 1.1))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("dtype", "precision", "is_taken"),
    [
        ("bfloat16", None, True),
        ("bfloat16", TF32, True),
        ("bfloat16", "exact", False),
        ("float16", None, False),
        ("float16", "fast", True),
    ],
)
def test_where_a_program_takes_winograd(model, dtype, precision, is_taken):
    require_targets("gfx1100")
    make, graph = graph_of(model, 192, 96, dtype)
    convs = convs_of(to_program(graph, precision=precision), make, "gfx1100")
    assert {step.kernel.startswith("winograd") for step in convs} == {is_taken}


def test_a_cache_that_is_read_late_takes_no_copy_of_its_own(narrow_counts_as_wide):
    make = Maker(dtype="bfloat16")
    x = rms_norm(make, make.conv(make.input(1, 8, 4, 5, 5)))
    y = make.conv(x)
    for _ in range(12):
        y = make.conv(y)
    graph = make.graph(y, make.conv(build.narrow(x, 2, 2, 2)))
    x = np.empty(make.inputs[0].shape, DTYPES["bfloat16"])
    copies = [
        [step.op for step in to_program(graph, precision=precision).explain(x).steps].count("copy")
        for precision in (None, "exact")
    ]
    assert copies[0] == copies[1] - 1


@pytest.mark.parametrize("frames", [2, 4])
def test_strips_of_a_layer_with_a_cache_take_their_norm(monkeypatch, narrow_counts_as_wide, frames):
    monkeypatch.setattr(fitting.Fitter, "_exact", None)
    monkeypatch.setattr(absorb, "_WIDE", 8)
    make, caches = Maker(dtype="bfloat16"), []
    x = make.conv(make.input(1, 1, frames, 96, 16), 8)
    for _ in range(2):
        x = rms_norm(make, x)
        caches.append(build.narrow(x, 2, frames - 2, 2))
        x = make.conv(build.concat([make.input(1, 8, 2, 96, 16), x], 2), padding=(0, 1, 1))
    program = to_program(make.graph(make.conv(x, 1), *caches), in_place={1: 1, 2: 2})
    inputs = [each.astype(DTYPES["bfloat16"]) for each in make.arguments()]
    budget = int(0.6 * program.explain(*inputs).peak_bytes)
    steps = [step.op for step in program.explain(*inputs, memory_budget=budget).steps]
    assert steps.count("fused_conv") >= 4
    whole = program(*(each.copy() for each in inputs))
    for y, expected in zip(program(*inputs, memory_budget=budget), whole, strict=True):
        np.testing.assert_allclose(y.astype(float), expected.astype(float), atol=0.03)


def test_a_layer_stays_exact_unless_a_norm_feeds_it_alone():
    require_targets("gfx1100")
    make = Maker(dtype="bfloat16")
    x = make.input(1, 256, 96, 96)
    shared = group_norm(make, x)
    graph = make.graph(make.conv(x), make.conv(shared), shared)
    for precision, expected in (None, False), (TF32, False), ("fast", True):
        convs = convs_of(to_program(graph, precision=precision), make, "gfx1100")
        assert [step.kernel.startswith("winograd") for step in convs] == [expected] * 2


def test_a_thin_residual_block_takes_no_more_memory_than_the_exact_one():
    require_targets("sm_90a")
    make = Maker(dtype="bfloat16")
    x = make.conv(make.input(1, 96, 5, 480, 832))
    hidden = make.conv(rms_norm(make, x))
    graph = make.graph(make.conv(apply("add", make.conv(rms_norm(make, hidden)), x)))
    clip = np.empty(make.inputs[0].shape, DTYPES["bfloat16"])
    joined, exact = (
        to_program(graph, precision=precision).explain(clip, arch="sm_90a").peak_bytes
        for precision in (None, "exact")
    )
    assert joined <= exact
