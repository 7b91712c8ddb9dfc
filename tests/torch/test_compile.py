"""torch.compile(backend="dlops") against eager torch: values, strides, aliasing and gradients."""

import copy
import gc
import logging
import re
import weakref

import numpy as np
import pytest
from support import import_timm

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_forms import FORMS, Lambda, residual_net  # noqa: E402

import dlops.torch  # noqa: E402, F401 (it names the back end in a checkout)
from dlops.torch.compiler import backward, partition  # noqa: E402

FREEZE = {"options": {"freeze": True}}


@pytest.fixture(autouse=True)
def _fresh(caplog):
    torch._dynamo.reset()
    caplog.set_level(logging.INFO, "dlops")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    assert [r.message for r in caplog.get_records("call") if r.levelname == "WARNING"] == []


@pytest.fixture
def programs(monkeypatch):
    """Each program that the back end makes."""
    made, real = [], partition.to_program
    monkeypatch.setattr(
        partition, "to_program", lambda *a, **k: made.append(real(*a, **k)) or made[-1]
    )
    return made


def compiled(model, **options):
    return torch.compile(model, backend="dlops", fullgraph=True, **options)


def on_torch(caplog):
    return sorted(set(re.findall(r" x (?:aten\.)?(\S+):", caplog.text)))


def assert_same(actual, expected, tolerance=1e-3, check_stride=True):
    options = {"rtol": tolerance, "atol": tolerance, "check_stride": check_stride}
    torch.testing.assert_close(actual, expected, **options)


def images(place="cpu", shape=(2, 8, 6, 6)):
    return torch.randn(shape, device=place)


@pytest.mark.parametrize("name", FORMS)
@torch.no_grad()
def test_a_form_runs_as_one_program(name, programs, caplog, place):
    model, x = FORMS[name]().to(place).eval(), images(place)
    assert_same(compiled(model)(x), model(x))
    assert (len(programs), on_torch(caplog)) == (1, [])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [{}, FREEZE])
def test_a_residual_net_in_each_format(options, memory_format, programs, place):
    model = residual_net().to(place, memory_format=memory_format).eval()
    x = images(place).contiguous(memory_format=memory_format)
    with torch.inference_mode():
        assert_same(compiled(model, **options)(x), model(x))
    (program,) = programs
    assert (len(program.inputs) == 1) == bool(options)


@torch.no_grad()
def test_ops_that_dlops_lacks_run_between_programs(programs, caplog, place):
    def body(net, x):
        y = net.conv(x).relu()
        z = torch.as_strided(net.conv(y.cumsum(1).sin()), (2, 8, 5), (288, 36, 7), 1)
        return z + y[..., 0, 1:], net.conv(y).argmax(1), torch.view_as_complex(y.view(-1, 2))

    model, x = Lambda(body).to(place), images(place)
    assert_same(compiled(model)(x), model(x))
    assert on_torch(caplog) == ["argmax", "as_strided", "cumsum", "view_as_complex"]
    assert len(programs) == 3


@pytest.mark.parametrize("form", ["plain", "masked", "grouped", "causal"])
@torch.no_grad()
def test_attention_joins_the_program(form, programs, caplog, place):
    def body(net, x):
        q = net.conv(x).flatten(2).mT.contiguous().unflatten(2, (2, 4)).transpose(1, 2)
        kv = q[:, :1] if form == "grouped" else q
        mask = q[:, :1, :, :1].mT if form == "masked" else None
        options = {"is_causal": form == "causal", "enable_gqa": form == "grouped"}
        return F.scaled_dot_product_attention(q, kv, kv, mask, **options).relu()

    model, x = Lambda(body).to(place), images(place)
    assert_same(compiled(model)(x), model(x))
    assert (len(programs), len(on_torch(caplog))) == ((2, 1) if form == "causal" else (1, 0))


@torch.no_grad()
def test_torchs_unfused_attention_gives_zeros_for_a_hidden_query(programs, caplog, place):
    def body(q, mask):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q, mask)

    q, mask = images(place, (2, 2, 6, 4)), images(place, (6, 6))
    mask[0], mask[1], mask[2, 1:], mask[3, 2] = -torch.inf, torch.finfo().min, -torch.inf, torch.nan
    mask[1, 0] = -torch.inf
    torch.testing.assert_close(compiled(body)(q, mask), body(q, mask), equal_nan=True)
    assert (len(programs), on_torch(caplog)) == (1, [])


@torch.no_grad()
def test_autocast_keeps_instance_norms_and_interpolations_in_the_program(programs, caplog, place):
    def body(net, x):
        y = F.instance_norm(net.conv(x), weight=net.norm.weight, bias=net.norm.bias)
        return y, F.interpolate(F.instance_norm(y), scale_factor=2, mode="bilinear")

    model, x = Lambda(body).to(place), images(place)
    with torch.autocast(place, torch.bfloat16):
        assert_same(compiled(model)(x), model(x), 5e-2)
    assert (len(programs), on_torch(caplog)) == (1, [])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_circular_padding_copies_only_the_border(memory_format, programs, place):
    wrapping = nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular")
    model = nn.Sequential(nn.Conv2d(8, 8, 1), wrapping, nn.CircularPad2d((2, 0, 0, 0))).to(place)
    x = images(place).contiguous(memory_format=memory_format)
    assert_same(compiled(model, **FREEZE)(x), model(x))
    assert [step.op for step in programs[0].explain(x).steps].count("copy") <= 6


@pytest.mark.parametrize("in_place", [False, True])
def test_a_norms_backward_op_takes_each_activation(in_place, caplog, place):
    def body(net, x):
        y = F.leaky_relu(F.instance_norm(net.conv(x)), 0.2, in_place)
        y = F.relu6(net.norm(net.conv(y)) + 4 * x, in_place)
        return F.hardswish(net.group_norm(net.conv(y)), in_place).sin()

    stock, x = Lambda(body).to(place), images(place)
    ours = copy.deepcopy(stock)
    for call in (stock, compiled(ours)):
        call(x).sum().backward()
    for own, wanted in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_same(own.grad, wanted.grad)
    assert not [op for op in on_torch(caplog) if op.endswith("_backward")]


@torch.no_grad()
def test_numpys_numbers_end_no_program(programs, place):
    model, x = Lambda(lambda net, x: net.conv(net.conv(x) / net.gain)).to(place), images(place)
    ours = compiled(model)
    for model.gain in np.sqrt([2.0, 3.0]):
        assert_same(ours(x), model(x))
    assert len(programs) == 1


@torch.no_grad()
def test_float64_and_empty_tensors_run_on_torch(programs, place):
    model = residual_net().to(place).eval()
    assert_same(compiled(model)(images(place)[:0]), model(images(place)[:0]))
    x = images(place).double()
    assert_same(compiled(model.double())(x), model(x), 1e-9)
    assert programs == []


@torch.no_grad()
def test_random_numbers_are_eagers(place):
    model = Lambda(lambda net, x: net.conv(F.dropout(y := net.conv(x)) + torch.rand_like(y)))
    results, x = [], images(place)
    for each in (model.to(place), compiled(model)):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same(*results)


@pytest.mark.parametrize("options", [{}, FREEZE])
@torch.no_grad()
def test_writes_and_shared_memory_are_eagers(options, place):
    def body(net, x):
        before, y = x.clone(), net.conv(x)
        x[:, :2].mul_(2)
        y.flatten(1)[:, :5] = 1
        net.norm.running_mean.add_(y.mean((0, 2, 3)))
        return before, x[0], y, y[1, 2:], y.clone(), net.conv.bias * 2, net.conv.bias[1:]

    def effects(model, run):
        x = torch.arange(576.0, device=place).view(2, 8, 6, 6).sin()
        first = run(x)
        for result in first[:4] + first[5:]:
            result.add_(1)
        return first, x, run(x), model.state_dict()

    stock = Lambda(body).to(place)
    ours = copy.deepcopy(stock)
    assert_same(effects(ours, compiled(ours, **options)), effects(stock, stock))


@torch.no_grad()
def test_weights_are_live_unless_frozen(place):
    model, x = residual_net().to(place).eval(), images(place)
    live, frozen, before = compiled(model), compiled(model, **FREEZE), model(x)
    live(x), frozen(x)
    for tensor in model.state_dict().values():
        tensor.data.mul_(2)
    assert_same(live(x), model(x))
    assert_same(frozen(x), before)


@torch.no_grad()
def test_frozen_models_of_one_class_keep_their_own_weights(programs):
    first, second, x = residual_net().eval(), residual_net().eval(), images()
    run = compiled(lambda model, x: model(x), **FREEZE)
    for model in (first, second, first):
        assert_same(run(model, x), model(x))
    watches = [*map(weakref.ref, programs)]
    del second, programs[:]
    gc.collect()
    assert [watch() is not None for watch in watches] == [True, False]


@pytest.mark.parametrize("options", [{}, FREEZE])
@torch.no_grad()
def test_dynamic_sizes_add_no_guard(options, programs, place):
    def body(net, x):
        y = F.interpolate(F.conv2d(net.norm(x), net.conv.weight, stride=2), scale_factor=2)
        tokens = y.cumsum(1)[:, :, 1:].flatten(2).transpose(1, 2)
        return net.linear(tokens).transpose(1, 2).reshape(len(x), 8, -1, y.shape[3]).relu()

    model = Lambda(body).to(place).eval()
    run = compiled(model, dynamic=True, **options)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(2, 8, 9, 11), (3, 8, 12, 7), (5, 8, 20, 20)]:
            x = images(place, shape)
            assert_same(run(x), model(x))
    assert len(programs) == 2


@torch.no_grad()
def test_autocast_and_bfloat16(place):
    model, x = residual_net().to(place).eval(), images(place)
    with torch.autocast(place, torch.bfloat16):
        assert_same(compiled(model)(x), model(x), 5e-2)
    model, x = model.bfloat16(), x.bfloat16()
    assert_same(compiled(model, **FREEZE)(x), model(x), 5e-2)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="options has 'frozen'; use 'freeze' and 'precision'"):
        compiled(nn.ReLU(), options={"frozen": True})(images())


def steps(model, run, x, count=2):
    x = x.clone().requires_grad_()
    for _ in range(count):
        y = run(x)
        y.sin().mean().backward()
    return y, x.grad, [p.grad for p in model.parameters()], list(model.buffers())


def assert_same_training(model, x, tolerance=1e-3, **options):
    ours = copy.deepcopy(model)
    expected = steps(model, model, x)
    assert_same(steps(ours, compiled(ours, **options), x), expected, tolerance)


@pytest.mark.parametrize("training", [True, False])
def test_training_leaves_no_conv_norm_or_activation_to_torch(training, caplog, place):
    assert_same_training(residual_net().to(place).train(training), images(place))
    assert not re.findall("conv|norm|silu|threshold|gelu|copy", " ".join(on_torch(caplog)))


def _shared_norm(net, x):
    y = net.norm(net.conv(x))
    return F.relu(y + net.norm(x)) + F.silu(net.norm(y))


def _read_twice(net, x):
    y = net.norm(net.conv(x))
    return F.relu(y) * y + F.gelu(net.group_norm(y) + x)


def _checkpointed(net, x):
    def block(x):
        return F.silu(net.group_norm(net.conv(x)))

    return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) + x


def _resampled(net, x):
    y = F.interpolate(F.instance_norm(net.conv(x)), scale_factor=1.5, mode="bilinear")
    return F.max_pool2d(F.interpolate(y, scale_factor=2) * torch.linspace(1, 2, 18).to(x), 2)


@pytest.mark.parametrize("body", [_shared_norm, _read_twice, _checkpointed, _resampled])
def test_training_where_a_fusion_is_not_plain(body, place):
    assert_same_training(Lambda(body).to(place), images(place))


def test_training_with_dynamic_sizes(place):
    assert_same_training(residual_net().to(place), images(place), dynamic=True)


def test_training_under_autocast(place):
    model = residual_net().to(place)
    ours, x = copy.deepcopy(model), images(place)
    cast = torch.autocast(place, torch.bfloat16)
    assert_same(steps(ours, cast(compiled(ours)), x), steps(model, cast(model), x), 0.1)


@pytest.fixture
def calls(monkeypatch):
    """The ops of each program's first run."""
    found, real = [], partition.Policy.build

    def build(*arguments):
        run, ops = real(*arguments), []
        found.append(ops)

        def watched(inputs):
            steps = run.__self__.explain(*(x.detach() for x in inputs)).steps
            ops[:] = [step.op for step in steps]
            return run(inputs)

        return watched

    monkeypatch.setattr(partition.Policy, "build", build)
    return found


class _ScaledBlock(nn.Module):
    """ConvNeXt's, with the float32 norm that autocast gives it on a GPU."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.scale = nn.Parameter(torch.linspace(-1, 2, 8))

    def forward(self, x):
        y = self.mlp(self.norm(self.conv(x).permute(0, 2, 3, 1).float()))
        return x + y.permute(0, 3, 1, 2) * self.scale.view(1, -1, 1, 1)


@pytest.fixture(params=[False, True])
def wide_sums(request):
    """Gives the CPU's autocast the rule that a GPU's has for sums."""

    def in_float32(x, dims, keepdim=False, *, dtype=None):
        with torch._C._DisableAutocast():
            return torch.sum(x, dims, keepdim, dtype=dtype or torch.float32)

    with torch.library._scoped_library("aten", "IMPL") as library:
        if request.param:
            library.impl("sum.dim_IntList", in_float32, "AutocastCPU")
        yield


@pytest.mark.usefixtures("wide_sums")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_backward_pass_under_autocast_is_one_program(memory_format, dynamic, calls, place):
    model = _ScaledBlock().to(place, memory_format=memory_format)
    x = images(place, (4, 8, 6, 6)).contiguous(memory_format=memory_format)
    stock, ours, cast = (
        copy.deepcopy(model),
        copy.deepcopy(model),
        torch.autocast(place, torch.bfloat16),
    )
    exact, rounded = steps(model, model, x), steps(stock, cast(stock), x)
    found = steps(ours, cast(compiled(ours, dynamic=dynamic)), x)
    assert_same(found, rounded, 0.05)

    def error(results):
        pairs = zip(results[2], exact[2], strict=True)
        return sum((own - wanted).norm() / wanted.norm() for own, wanted in pairs)

    assert error(found) < 1.1 * error(rounded)
    _, ops = calls
    # The scale's and the activation's passes also sum the linear layers' biases.
    assert (ops.count("batch_norm_backward"), ops.count("group_norm_stats")) == (2, 1)
    assert ops.count("conv_backward_weight") == 3


def test_a_norms_detour_through_float32_is_not_saved(place):
    def body(net, x):
        return net.layer_norm(x.float()).bfloat16() * 2

    stock, saved = Lambda(body).to(place), []
    ours, x = copy.deepcopy(stock), images(place, (5, 8)).bfloat16()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = steps(ours, compiled(ours), x)
    assert {tensor.dtype for tensor in saved if tensor.shape == x.shape} == {torch.bfloat16}
    assert_same(found, steps(stock, stock, x), 2e-2)


@pytest.mark.parametrize("function", [F.relu, F.silu, F.gelu, nn.LeakyReLU(0.2, inplace=True)])
def test_an_activations_derivative_sums_the_bias_before_it(function, calls, place):
    def body(net, x):
        y = function(F.conv_transpose2d(x, net.conv.weight, net.conv.bias, 2, 1, 1))
        return function(net.conv(y))

    assert_same_training(Lambda(body).to(place), images(place))
    assert (calls[-1].count("batch_norm_backward"), calls[-1].count("group_norm_stats")) == (2, 0)


def test_a_branchs_gradient_is_added_by_a_convolution(calls, place):
    assert_same_training(Lambda(lambda net, x: net.conv(x) + x).to(place), images(place))
    assert (calls[-1].count("conv"), calls[-1].count("conv_backward_data")) == (1, 0)


def test_a_large_product_stays_on_torch(caplog, monkeypatch, place):
    monkeypatch.setitem(backward._LARGEST_PRODUCT, place, 100)
    assert_same_training(
        nn.Linear(8, 8).to(place).bfloat16(), images(place, (5, 8)).bfloat16(), 0.05
    )
    assert on_torch(caplog) == ["mm"]


def test_a_long_backward_pass_frees_its_saved_tensors_in_parts(programs, monkeypatch, place):
    monkeypatch.setattr(backward, "_LEAST_PART_BYTES", 0)
    model = nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(12))).to(place)
    assert_same_training(model, images(place))
    assert 5 <= len(programs) <= 8


def test_training_in_bfloat16(place):
    assert_same_training(residual_net().to(place).bfloat16(), images(place).bfloat16(), 0.15)


def test_gradients_that_no_program_holds_are_the_same(monkeypatch, place):
    monkeypatch.setattr(partition._Step, "_make", lambda step, inputs: step._interpret)
    assert_same_training(
        nn.Sequential(residual_net()[:-1], _ScaledBlock()).to(place), images(place)
    )


@torch.no_grad()
def test_batch_statistics_without_a_gradient(place):
    model, x = residual_net().to(place), images(place)
    ours = copy.deepcopy(model)
    assert_same((compiled(ours, **FREEZE)(x), ours.state_dict()), (model(x), model.state_dict()))


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
@torch.no_grad()
def test_timm(name, programs, place):
    model = import_timm().create_model(name).to(place, memory_format=torch.channels_last).eval()
    x = images(place, (2, 3, 32, 32))
    assert_same(compiled(model, **FREEZE)(x), model(x))
    assert 1 <= len(programs) <= 4
