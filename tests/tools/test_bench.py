"""`dlops bench`: that it measures what it says, sums it up rightly and survives a failure."""

import json
import math
import sys
from dataclasses import replace
from functools import partial

import pytest
from support import import_timm

import dlops
from dlops.bench import workloads
from dlops.bench.options import SECTIONS
from dlops.bench.results import DLOPS, Report, Row, Timing
from dlops.bench.summary import summaries
from dlops.cli import main

torch = pytest.importorskip("torch")

from dlops.bench import machine, models, norms, onnx_runtime, written_out, zoo  # noqa: E402

TINY = ("--rows", "resnet/tiny")


@pytest.fixture(autouse=True)
def _small_problems(monkeypatch):
    for kind in (machine.Machine, machine.Gpu):
        monkeypatch.setattr(kind, "_matrix_side", 32)
        monkeypatch.setattr(kind, "_copy_bytes", 1 << 16)
    monkeypatch.setattr(machine, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(workloads, "_CPU_FLOPS", 3e7)
    monkeypatch.setattr(norms, "_GROUP_NORM_SHAPES", ((64, 2, 16),))
    monkeypatch.setattr(norms, "_BATCH_NORM_SHAPES", ((16, 5),))


def bench(capsys, *arguments, device="cpu"):
    status = main(["bench", *arguments, "--device", device, "--budget", "1", "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_the_workloads_and_their_classes():
    rows = workloads.conv_workloads()
    assert len(rows) == 33
    assert rows["resnet/stem"].output_shape == (128, 64, 112, 112)
    assert rows["image_vae/512x128"].flops == 2 * 128 * 128 * 512 * 512 * 9
    held_out = workloads.held_out_workloads(seed=0)
    assert len(set(held_out.values()) - set(rows.values())) == 30
    assert held_out == workloads.held_out_workloads(seed=0) != workloads.held_out_workloads(seed=1)
    for shape in rows.values():
        small = workloads.for_cpu(shape)
        assert small.flops <= 3e7
        assert min(small.output_shape) >= 1
        assert replace(small, n=shape.n, size=shape.size, dtype=shape.dtype) == shape


def test_the_model_layers_and_their_directions():
    layers = list(workloads.model_layers().values())
    assert (len(layers), sum(len(layer.directions) for layer in layers)) == (164, 272)
    transposed = workloads.model_layers()["audio/oobleck_decode/141"]
    assert transposed.directions == ("bwd-data",)
    assert transposed.shape.output_shape == (1, 512, 1, 16384)
    assert transposed.shape.input_shape == (1, 256, 1, 65536)
    assert workloads.special_layers()["strides/stft"].shape.output_shape == (8, 1026, 1, 626)


def check_every_section(capsys, device):
    rows = ("--rows", "resnet/tiny", "held_out/0", "*-norm*", "classifier", "sd-unet-deep")
    status, report = bench(capsys, *SECTIONS, *rows, "--no-compile", device=device)
    assert status == 0, [row for row in report["rows"] if row["failure"]]
    sections = [row["section"] for row in report["rows"]]
    assert {name: sections.count(name) for name in sections} == {
        **{"conv": 3, "held-out": 3, "group-norm": 1, "group-norm-backward": 1},
        **{"batch-norm": 4, "matmul": 1, "attention": 1, "host": 2, "import": 1},
    }
    for row in report["rows"]:
        assert row["ours"][DLOPS]["seconds"] > 0
        assert all(timing["seconds"] > 0 for timing in (row["peers"] | row["instances"]).values())
    return report


def test_every_section_on_the_cpu(capsys):
    report = check_every_section(capsys, "cpu")
    for row in report["rows"][:3]:
        assert 0 < row["ours"][DLOPS]["error"] < 1e-5
        assert 0 < row["peers"]["torch"]["error"] < 1e-5
    assert {"conv fwd", "group-norm", "host"} <= {kind["work"] for kind in report["summary"]}
    assert "only rows that match" in report["caveats"]["rows"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
def test_every_section_on_the_gpu(capsys):
    report = check_every_section(capsys, "cuda")
    assert report["machine"]["name"] == torch.cuda.get_device_name()
    assert report["rows"][0]["ours"]["portable"]["kernel"].startswith("igemm")


@pytest.mark.parametrize(
    ("section", "rows", "package"),
    [
        ("models", "esrgan", "torch"),
        ("compiled", "esrgan", "torch"),
        ("programs", "esrgan", "torch"),
        ("training", "resnet50", "timm"),
        ("optimized-decode", "*", "diffusers"),
        ("jax-grad", "*3d", "jax"),
        ("onnx", "resnet50", "onnxruntime"),
        ("cpu-kinds", "linear_down", "torch"),
        ("onnx-programs", "*", "onnxruntime"),
    ],
)
def test_the_frameworks_sections(capsys, monkeypatch, section, rows, package):
    import_timm() if package == "timm" else pytest.importorskip(package)
    monkeypatch.setitem(models._CLASSIFIERS, "resnet50", "test_resnet")
    monkeypatch.setitem(zoo.MODELS, "esrgan", replace(zoo.MODELS["esrgan"], shapes=((1, 3, 6, 6),)))
    monkeypatch.setitem(models._IMAGES, "cpu", (4, 32))
    monkeypatch.setitem(models._DECODED_SIDE, "cpu", 32)
    monkeypatch.setattr(models, "_VAE_WIDTHS", (32, 32, 64, 64))
    monkeypatch.setattr(onnx_runtime, "_LATENT_SIDE", 4)
    monkeypatch.setattr(onnx_runtime, "_UNET_SIDE", 16)
    monkeypatch.setattr(written_out, "_RESNET_STAGES", ((8, 2), (12, 1)))
    monkeypatch.setattr(written_out, "_MOBILENET_STAGES", ((8, 2, 2),))
    monkeypatch.setattr(written_out, "_UNET_WIDTHS", (4, 8, 16))
    monkeypatch.setattr(models, "_STEPS_A_SAMPLE", 1)
    status, report = bench(capsys, section, "--no-compile", "--rows", rows)
    assert status == 0, report["rows"]
    for row in report["rows"]:
        (peer,) = row["peers"].values()
        assert min(peer["seconds"], row["ours"][DLOPS]["seconds"]) > 0
        assert 0 < row["ours"][DLOPS]["error"] < 3e-2


def test_a_failure_or_a_wrong_result_loses_only_its_own_row(capsys, monkeypatch):
    def break_op(name, replacement):
        # `explain` must still reach the real op, which it calls with a stream.
        real = getattr(dlops, name)

        def op(*args, stream=None, **options):
            result = real(*args, stream=stream, **options)
            return result if stream else replacement(result)

        monkeypatch.setattr(dlops, name, op)

    break_op("conv", lambda result: result * 1.01)
    break_op("conv_backward_data", lambda result: 1 / 0)
    status, report = bench(capsys, "conv", *TINY)
    assert status == 1
    forward, data, weight = (row["ours"][DLOPS] for row in report["rows"])
    assert (forward["seconds"], forward["failure"]) == (
        None,
        "wrong result: relative error 1.0e-02",
    )
    assert data["failure"].startswith("ZeroDivisionError")
    assert weight["seconds"] > 0
    failed = {kind["work"]: kind["failed"] for kind in report["summary"]}
    assert [failed[f"conv {way}"] for way in workloads.DIRECTIONS] == [1, 1, 0]


def test_contenders_take_turns_and_get_their_median():
    order = []
    clock = machine.Machine(torch.device("cpu"))
    clock._clock = lambda runs: [run() for run in runs]
    times = {"a": iter([4.0, 400.0, 2.0]), "b": iter([9.0, 6.0, 3.0])}
    samplers = [
        machine.Sampler(lambda n=name: order.append(n) or next(times[n]), calls, seconds=1.0)
        for name, calls in (("a", 2), ("b", 3))
    ]
    assert clock.race(samplers, budget=3.0) == [2.0, 2.0]
    assert [set(order[at : at + 2]) for at in (0, 2, 4)] == [{"a", "b"}] * 3


def conv_row(name, ours, tags=("dense", "wide", "16-bit"), **more):
    timings = {"ours": {DLOPS: Timing(ours, 2e-3, kernel="a")}, "peers": {"cuDNN": Timing(1, 2e-3)}}
    return Row("conv", name, "fwd", tags=list(tags), **timings, **more)


def test_a_summary_takes_only_its_own_rows():
    rows = [
        conv_row("s/fast", 0.25, instances={"a": Timing(3), "b": Timing(2)}),
        conv_row("s/slow", 2.0, copies=["weight: packed"]),
        conv_row("s/thin", 100.0, tags=["dense", "16-bit"], copies=["x: 3 channels"]),
    ]
    rows.append(conv_row("s/wrong", 0.001, failure="wrong result"))
    found = {kind.work: kind for kind in summaries(Report({}, rows))}
    wide = found["conv fwd, wide 16-bit"]
    assert (wide.rows, wide.failed, wide.geomean) == (3, 1, pytest.approx(math.sqrt(2)))
    assert (wide.lowest, wide.lowest_row, wide.highest) == (0.5, "s/slow fwd", 4)
    assert (found["conv fwd"].rows, found["conv fwd"].lowest) == (4, 0.01)
    assert found["conv, default choice over the best instance"].geomean == pytest.approx(2 / 3)
    assert len(found) == 3


def test_a_saved_run_prints_and_plots_again(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    saved, plot = tmp_path / "run.json", tmp_path / "run.png"
    assert main(["bench", "conv", *TINY, "--device", "cpu", "--save", str(saved)]) == 0
    measured = capsys.readouterr().out.splitlines()
    assert main(["bench", "--load", str(saved), "--plot", str(plot)]) == 0
    assert capsys.readouterr().out.splitlines() == [x for x in measured if " rows in " not in x]
    assert sum(line.startswith("resnet/tiny") for line in measured) == 3
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_legend_names_a_row_without_a_variant_by_its_section(monkeypatch, tmp_path):
    figure = pytest.importorskip("matplotlib.figure")
    from dlops.bench.plot import save_plot

    drawn = []
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *_, **__: drawn.append(self))
    times = {"ours": {"dlops": Timing(1.0)}, "peers": {"torch": Timing(2.0)}}
    rows = [Row("conv", "a", "fwd", **times), Row("decoder", "b", **times)]
    save_plot(Report({"name": "a card"}, rows), tmp_path / "run.png")
    assert [text.get_text() for text in drawn[0].legends[0].get_texts()] == ["fwd", "decoder"]


def test_a_killed_run_leaves_its_finished_rows(monkeypatch, tmp_path):
    monkeypatch.setattr(dlops, "conv_backward_data", lambda *_, stream=None, **__: sys.exit())
    with pytest.raises(SystemExit):
        main(["bench", "conv", *TINY, "--device", "cpu", "--save", str(tmp_path / "run.json")])
    report = Report.load([tmp_path / "run.json"])
    assert report.rows[0].speedup() > 0
    assert report.caveats["stopped"] == "the run did not finish"


def test_the_decoder_and_scaling_sections(capsys, monkeypatch):
    pytest.importorskip("diffusers")
    from dlops.bench import decoders, models

    monkeypatch.setattr(models, "_VAE_WIDTHS", (32, 32, 32, 32))
    monkeypatch.setattr(decoders, "_WAN_WIDTH", 8)
    monkeypatch.setitem(decoders._IMAGE, "cpu", (1, 16, 2, 2))
    monkeypatch.setattr(decoders, "_WAN22_WIDTHS", {"base_dim": 8})
    sections = ("decoder", "decoder-budget", "video-decoder", "wan22-decoder", "encoder", "scaling")
    status, report = bench(capsys, *sections, "--rows", "*coder*", "resnet")
    assert status == 0, report["rows"]
    measured = [row["section"] for row in report["rows"] if row["ours"][DLOPS]["seconds"] > 0]
    assert [measured.count(section) for section in sections] == [3, 4, 2, 2, 4, 1]
    assert all(row["ours"][DLOPS]["error"] < 1e-4 for row in report["rows"][1:])


def test_the_optimized_vae_sections(capsys, monkeypatch):
    pytest.importorskip("diffusers")
    flux = zoo.MODELS["flux_decode"]
    narrow = partial(flux.make, block_out_channels=(32,) * 4, layers_per_block=1)
    monkeypatch.setitem(
        zoo.MODELS, "flux_decode", replace(flux, make=narrow, shapes=((1, 16, 2, 2),))
    )
    status, report = bench(
        capsys, "optimized-vae", "vae-budget", "--rows", "flux_decode", "--no-compile"
    )
    assert status == 0, report["rows"]
    whole, budgeted = report["rows"]
    assert whole["ours"][DLOPS]["kernel"] == "0 kinds of op on torch"
    assert whole["beside"].keys() == {"dlops.vae", "first call", "first at a new size"}
    assert max(row["ours"][DLOPS]["error"] for row in (whole, budgeted)) < 1e-4
