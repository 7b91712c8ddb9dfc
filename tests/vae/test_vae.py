"""The decoders against diffusers: every model, framework and way to save memory."""

import copy
import tracemalloc
from collections import Counter
from functools import partial
from itertools import accumulate, product

import numpy as np
import pytest
from vae_models import GROUPS, error, expected, latent, least_budget, model, torch

import dlops
from dlops.graph.rules import winograd
from dlops.vae import BudgetError, coder, load_decoder

CLOSE = 1e-4


def load(name, like):
    return load_decoder(model(name).state_dict(), like=like, norm_groups=GROUPS)


def traced_peak(function):
    tracemalloc.start()
    try:
        result = function()
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def torch_peak(function, like):
    """The most bytes that torch holds during a call, beyond those it held before."""
    if like.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("name", ["sd", "flux", "flux2", "no attention"])
@pytest.mark.parametrize("size", [(1, 1), (7, 5)])
def test_pictures_match_diffusers(name, size):
    z = latent(name, *size, batch=2)
    assert error(load(name, z)(z), expected(name, z)) < CLOSE


@pytest.mark.parametrize("frames", [1, 2, 3, 6, 10])
def test_videos_match_diffusers_in_any_chunks(monkeypatch, frames):
    z = latent("wan", frames, 3, 2, batch=2)
    decoder, wanted = load("wan", z), expected("wan", z)
    assert frames == 1 or 0 < np.mean(np.abs(wanted) == 1) < 0.5  # the clamp has work to do
    assert error(decoder(z), wanted) < CLOSE
    for latents, first in ((4, 17), (2, 9), (1, 5)):  # larger frames make shorter chunks
        monkeypatch.setattr(coder, "_CHUNK_PIXELS", latents * 2 * 24 * 16)
        chunks = list(load("wan", z).chunks(z))
        assert chunks[0].shape[2] == min(first, wanted.shape[2])
        assert error(np.concatenate(chunks, 2), wanted) < CLOSE


@pytest.mark.parametrize(
    ("name", "frames"),
    [*product(["wan 2.2", "odd shortcuts", "qwen"], [1, 3, 7]), ("qwen 2.1", 1)],
)
def test_wans_relatives_match_diffusers(name, frames):
    z = latent(name, frames, 3, 2, batch=1 + (frames == 3))
    decoder, wanted = load(name, z), expected(name, z)
    assert decoder.result_shape(z.shape) == wanted.shape
    assert error(decoder(z), wanted) < CLOSE


@pytest.mark.parametrize(("name", "size"), [("wan 2.2", (3, 3, 1)), ("small wan", (6, 3, 2))])
def test_a_clip_within_its_least_budget(name, size):
    z = latent(name, *size)
    decoder = load(name, z)
    assert error(decoder(z, memory_budget=least_budget(decoder, z)), expected(name, z)) < CLOSE


def test_chunks_whose_norms_join_their_convolutions(monkeypatch):
    monkeypatch.setattr(winograd, "_LEAST_INTENSITY", 1)
    z = latent("small wan", 14, 3, 2)
    like = z.astype(np.float16)
    decoder = load_decoder(model("small wan").state_dict(), like=like, precision="fast")
    assert error(decoder(like), expected("small wan", z)) < 0.03
    plan = decoder._program(-1).explain_chunks(like, size=4, first=5)
    ops = Counter(step.op for step in plan.steps)
    assert ops["fused_conv"] >= 4 * 2 * 6  # in four chunks, both layers of six blocks


def test_qwen_image_21_takes_one_frame():
    z = latent("qwen 2.1", 2, 1, 1)
    with pytest.raises(dlops.InvalidValueError, match=r"takes \(N, 64, 1, H, W\)"):
        load("qwen 2.1", z)(z)


def test_a_latent_may_have_another_type_and_framework():
    z = latent("wan", 6, 1, 2).astype(np.float16)
    result = load("wan", torch.zeros(1))(z)
    assert result.dtype == torch.float32
    assert error(result.numpy(), expected("wan", z.astype(np.float32))) < CLOSE


@pytest.mark.parametrize(("name", "size"), [("flux", (4, 4)), ("small wan", (2, 1, 1))])
def test_on_each_device(device, name, size):
    if device.is_model and (name != "flux" or device.arch not in ("gfx1201", "gfx942", "sm_80")):
        pytest.skip("the host model takes too long for more")
    z = latent(name, *size)
    on_device = device.put(z)
    decoder = load(name, on_device)
    result = decoder(on_device, memory_budget=least_budget(decoder, on_device))
    assert isinstance(result, dlops.Tensor)
    assert error(result.numpy(), expected(name, z)) < CLOSE


@pytest.mark.parametrize(("name", "size"), [("sd", (8, 6)), ("wan", (4, 4, 4))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_error_is_no_larger_than_torchs(name, size, dtype):
    z = torch.from_numpy(latent(name, *size)).to(
        "cuda" if torch.cuda.is_available() else "cpu", dtype
    )
    narrow = copy.deepcopy(model(name)).to(z.device, dtype)
    wanted = copy.deepcopy(narrow).to("cpu", torch.float32).decode(z.cpu().float()).sample
    decoder = load_decoder(narrow.state_dict(), like=z, norm_groups=GROUPS)
    bound = (narrow.decode(z).sample.cpu() - wanted).norm()
    for budget in (None, least_budget(decoder, z)) if name == "sd" else (None,):
        result = decoder(z, memory_budget=budget)
        assert (result.dtype, result.device) == (dtype, z.device)
        assert (result.cpu() - wanted).norm() <= bound


@pytest.mark.parametrize("framework", ["torch", "jax.numpy", "cupy"])
@pytest.mark.parametrize(("name", "size"), [("sd", (5, 4)), ("small wan", (2, 2, 2))])
def test_results_belong_to_the_framework(framework, name, size):
    z = latent(name, *size)
    given = pytest.importorskip(framework).asarray(z)
    decoder = load(name, given)
    for budget in (None, least_budget(decoder, given)):
        result = decoder(given, memory_budget=budget)
        assert type(result) is type(given)
        assert error(dlops.asarray(result).numpy(), expected(name, z)) < CLOSE


def test_autograd_and_autocast_change_nothing():
    z = torch.from_numpy(latent("sd", 3, 3))
    decoder = load("sd", z)
    with torch.autocast("cpu"):
        result = decoder(z.clone().requires_grad_())
    with torch.inference_mode():
        assert torch.equal(result, decoder(z))


@pytest.mark.parametrize("name", ["sd", "wan"])
def test_result_shape_takes_only_a_latents_shape(name):
    with pytest.raises(dlops.InvalidValueError, match=r"shape \(4, 5, 6\); this decoder takes"):
        load(name, np.zeros(1, np.float32)).result_shape((4, 5, 6))


def test_jax_tracing_is_refused():
    jax = pytest.importorskip("jax")
    z = jax.numpy.asarray(latent("sd", 2, 2))
    with pytest.raises(dlops.UnsupportedError, match="outside jit"):
        jax.jit(load("sd", z))(z)


@pytest.mark.parametrize("name", ["sd", "flux", "no attention"])
@pytest.mark.parametrize(("dtype", "close"), [(np.float32, CLOSE), (np.float16, 2e-2)])
def test_strips_give_the_same_picture(name, dtype, close):
    z = latent(name, 23, 6)
    z += np.linspace(-3, 3, 23, dtype=np.float32)[:, None]  # so that strips differ in tone
    decoder = load(name, z.astype(dtype))
    assert error(decoder(z, memory_budget=least_budget(decoder, z)), expected(name, z)) < close


def test_a_budget_is_kept_and_the_least_is_exact():
    z = latent("sd", 48, 32)
    decoder = load("sd", z)
    decoder(z)
    whole, unbounded = traced_peak(lambda: decoder(z))
    least = least_budget(decoder, z)
    assert least < unbounded / 2
    with pytest.raises(BudgetError):
        decoder(z, memory_budget=least - 1)
    for budget in (least, least * 1.5):
        decoder(z, memory_budget=budget)  # the plans and their caches are not the decode's
        result, peak = traced_peak(lambda budget=budget: decoder(z, memory_budget=budget))
        assert peak <= budget + 4096  # Python's own objects are traced too
        assert error(result, whole) < CLOSE


@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("sd", (26, 22), torch.float32),
        ("sd", (26, 22), torch.bfloat16),
        ("small wan", (6, 2, 40), torch.bfloat16),
    ],
)
def test_torchs_peak_keeps_a_budget_from_the_first_call(name, size, dtype, place):
    """No other test has these sizes, so each op meets a new signature."""
    z = torch.from_numpy(latent(name, *size)).to(place, dtype)
    decoder = load(name, z)
    least = least_budget(decoder, z)
    # On a GPU the budget allows for what torch may round the arena and the result up by.
    needed = least if place == "cpu" else least - (2 << 20)
    for budget in (least, least * 1.5):
        assert 0.8 * needed < torch_peak(partial(decoder, z, memory_budget=budget), z) <= budget


def test_chunks_keep_a_budget_that_does_not_depend_on_the_frames():
    z = torch.from_numpy(latent("small wan", 9, 2, 40))
    decoder = load("small wan", z)
    least = least_budget(decoder.chunks, z)
    assert least == least_budget(decoder.chunks, torch.cat([z] * 5, 2))
    chunks = decoder.chunks(z, memory_budget=least)
    assert 0.8 * least < torch_peak(lambda: sum(1 for _ in chunks), z) <= least


def test_video_memory_does_not_grow_with_the_frames():
    def peak(frames):
        z = latent("wan", frames, 4, 4)
        decoder = load("wan", z)
        sum(1 for _ in decoder.chunks(z))
        return traced_peak(lambda: sum(1 for _ in decoder.chunks(z)))[1]

    assert peak(29) < 1.05 * peak(13)


@pytest.mark.parametrize(("name", "size"), [("flux", (2, 2)), ("wan", (10, 1, 1))])
def test_progress_rises_to_its_total(name, size):
    z, seen = latent(name, *size, batch=2), []
    load(name, z)(z, progress=lambda done, total: seen.append((done, total)))
    done, totals = zip(*seen, strict=True)
    assert len(done) > 2
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]}


@pytest.mark.parametrize(("name", "size"), [("flux", (2, 2)), ("wan", (2, 1, 1))])
def test_an_empty_batch(name, size):
    z = latent(name, *size)
    assert load(name, z)(z[:0]).shape == (0, *expected(name, z).shape[1:])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda z: z[0], {}, r"shape \(4, 2, 2\).*takes \(N, 4, H, W\)"),
        (lambda z: z[:, :3], {}, r"takes \(N, 4, H, W\)"),
        (lambda z: z[:, :, :0], {}, "at least one pixel"),
        (lambda z: z.astype(np.int32), {}, "z has the type int32"),
        (lambda z: z.tolist(), {}, "z is of type list"),
        (np.copy, {"memory_budget": "1GB"}, "number of bytes"),
        (np.copy, {"memory_budget": -1}, "number of bytes"),
        (np.copy, {"memory_budget": float("nan")}, "number of bytes"),
        (np.copy, {"progress": True}, "pass a function"),
    ],
)
def test_bad_calls_are_refused(change, options, message):
    z = latent("sd", 2, 2)
    with pytest.raises(dlops.Error, match=message):
        load("sd", z)(change(z), **options)


def test_attention_scores_beyond_float16():
    """diffusers stays finite there, because its attention keeps the scores in float32."""
    vae, z = copy.deepcopy(model("32 groups")), torch.from_numpy(latent("32 groups", 4, 4)).half()
    attention = vae.decoder.mid_block.attentions[0]
    attention.to_q.weight *= 130
    attention.to_k.weight *= 130
    decoder = load_decoder(vae.half().state_dict(), like=z)
    assert error(decoder(z).numpy(), vae.float().decode(z.float()).sample.numpy()) < 0.05
