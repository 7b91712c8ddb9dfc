"""Convolutions that are planned as other ones: unfolded windows, and sums in several parts."""

import numpy as np
import pytest
from conv_cases import DIRECTIONS, VIEWS, Call, Case
from support import channels_last, require_targets

import dlops

PATCHES = Case((20, 31), (10, 10), channels=3, filters=16, stride=10, padding=0)
WINDOWS = {
    "patches": PATCHES,
    "aligned_patches": PATCHES.but(size=(16, 24), taps=(8, 8), stride=8),
    "video_patches": Case((4, 9, 8), (2, 4, 4), channels=1, stride=(2, 4, 4), padding=0),
    "stft": Case((300,), (40,), channels=1, filters=18, stride=10, padding=20),
    "ragged_stft": Case((301,), (25,), channels=1, filters=10, stride=10, padding=13),
    "gaps": Case((23, 40), (2, 3), channels=2, filters=8, stride=(4, 11), padding=1),
    "stem": Case((2, 15, 17), (1, 7, 7), channels=3, filters=13, stride=2, padding=(0, 3, 3)),
    "wide": Case((70,), (24,), channels=40, filters=8, stride=12, padding=6),
}
LONG_SUM = Case(
    (3, 4), (3, 3), channels=96, filters=96, bias=True, residual=True, activation="silu"
)


@pytest.mark.parametrize("op", DIRECTIONS)
@pytest.mark.parametrize("name", WINDOWS)
def test_unfolded_windows(gpu, name, op):
    dtype = ("float16", "float32")[list(WINDOWS).index(name) % 3 == 2]
    Call(WINDOWS[name].but(bias=True, residual=True), op, dtype).run(gpu, kernel="unfolded")


@pytest.mark.parametrize("op", DIRECTIONS)
@pytest.mark.parametrize("view", VIEWS)
def test_every_view(gpu, view, op):
    call = Call(WINDOWS["aligned_patches"], op)
    call.run(gpu, call.arguments(gpu, view), kernel="unfolded")
    if op != "conv_backward_weight":
        call = Call(LONG_SUM, op)
        call.run(gpu, call.arguments(gpu, view), kernel="split_sum")


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_windows_take_every_padding_and_a_dilation(gpu, mode):
    case = Case((9, 12), (3, 4), channels=3, padding=2, dilation=2, padding_mode=mode)
    Call(case).run(gpu, kernel="unfolded")


@pytest.mark.parametrize("kernel", ["unfolded", "split_sum"])
def test_a_transposed_convolution_keeps_its_bias(gpu, kernel):
    rng = np.random.default_rng(0)
    shapes = (2, 256, 5), (256, 3, 7), (3,)
    arrays = [(rng.integers(-2, 3, shape) / 2).astype(np.float16) for shape in shapes]
    geometry = {"stride": 3, "padding": 2, "output_padding": 2}
    found = dlops.conv_transpose(*map(gpu.put, arrays), **geometry, kernel=kernel)
    assert (gpu.get(found) == dlops.reference.conv_transpose(*arrays, **geometry)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_split_sum_takes_what_the_implicit_gemm_does(gpu, dtype):
    case = LONG_SUM.but(
        size=(2, 3, 4), taps=(3, 3, 3), filters=13, history=1, padding_mode="replicate"
    )
    Call(case, dtype=dtype).run(gpu, kernel="split_sum")
    Call(LONG_SUM.but(stride=2), "conv_backward_data", dtype).run(gpu, kernel="split_sum")


TO_RGB = Case((7, 9), (3, 3), channels=30, filters=3, bias=True, residual=True)
FEW_FILTERS = {
    "image": TO_RGB.but(activation="silu"),
    "valid": TO_RGB.but(padding=0),
    "wide_padding": TO_RGB.but(padding=4, dilation=2),
    "along_w_alone": TO_RGB.but(taps=(5, 5), padding=2, padding_mode="reflect"),
    "video": TO_RGB.but(size=(2, 4, 5), taps=(3, 3, 3), history=1, padding_mode="replicate"),
    "sound": TO_RGB.but(size=(50,), taps=(7,), filters=2, padding=3),
}


@pytest.mark.parametrize("name", FEW_FILTERS)
def test_taps_as_filters(gpu, name):
    Call(FEW_FILTERS[name], dtype="float32").run(gpu, kernel="taps_as_filters_f32")


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("padding", [0, 3])
def test_taps_as_filters_in_a_first_layers_gradient(gpu, view, padding):
    call = Call(
        TO_RGB.but(channels=3, filters=28, padding=padding), "conv_backward_data", "float32"
    )
    call.run(gpu, call.arguments(gpu, view), kernel="taps_as_filters_f32")


def planned(arch, op, x_shape, weight_shape, **geometry):
    require_targets(arch)

    def empty(shape):
        order = channels_last(len(shape))
        return np.empty([shape[axis] for axis in order], np.float16).transpose(np.argsort(order))

    x, weight = empty(x_shape), empty(weight_shape)
    dy = empty(dlops.schema.shapes.conv(x_shape, weight_shape, **geometry))
    arguments = dict(
        zip(DIRECTIONS, [(x, weight), (dy, weight, x_shape), (x, dy, weight_shape)], strict=True)
    )
    return dlops.explain(op, *arguments[op], **geometry, arch=arch)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942", "sm_90a"])
class TestChoice:
    @pytest.mark.parametrize("op", DIRECTIONS)
    def test_launches_do_not_grow_with_the_stride(self, arch, op):
        assert planned(arch, op, (2, 1, 96, 96, 96), (768, 1, 16, 16, 16), stride=16).launches <= 5
        assert planned(arch, op, (8, 1, 160000), (1026, 1, 1024), stride=256).launches <= 6

    @pytest.mark.parametrize("op", DIRECTIONS)
    def test_odd_channels_of_a_large_layer_are_loaded_in_vectors(self, arch, op):
        assert "_v1" not in planned(arch, op, (64, 460, 14, 14), (772, 460, 3, 3), padding=1).kernel

    def test_a_small_map_with_a_long_sum_is_split(self, arch):
        kernel = planned(arch, "conv", (1, 1280, 8, 8), (320, 1280, 3, 3), padding=1).kernel
        assert kernel.startswith(("split_sum", "wgmma_tile"))
