"""Each op of the C ABI: its tensors, its options, and how those become parameter fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dlops import options as parse
from dlops.errors import Error, InvalidValueError
from dlops.options import Fields
from dlops.views import name_of_code

Options = tuple[Any, ...]  # as the caller spelled them, in the order of Op.options
Settings = dict[str, Any]  # by name, see Op.settle

# Options that become the field of the same name, whatever the rank.
_SCALARS: dict[str, Callable[[str, Any], Any]] = {
    "layout": parse.text,
    "weight_layout": parse.text,
    "kernel": parse.text,
    "groups": parse.integer,
    "num_groups": parse.integer,
    "eps": parse.real,
    "momentum": parse.real,
    "scale": parse.real,
    "activation": parse.activation,
    "norm_activation": parse.activation,
    "stats_groups": parse.integer,
    "per_frame": parse.flag,
    "frozen_stats": parse.flag,
    "skip_norm": parse.flag,
    "input_shape": parse.shape,
    "weight_shape": parse.shape,
    "counts": parse.integers,
    "out_dtype": parse.dtype,
}
_PER_AXIS = ("stride", "dilation", "upsample", "output_padding", "depth_to_space")
_LENGTHS = {"input_shape": "input_ndim", "weight_shape": "weight_ndim", "counts": "num_parts"}


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # as the user called it
    kind: str  # as dlops.h names it
    inputs: tuple[str, ...]  # in the order of the slots
    results: tuple[str, ...]
    options: tuple[str, ...]  # in the order that the op's function packs them
    mutates: tuple[str, ...] = ()
    rank: int | None = None  # the spatial rank that the op insists on
    channels_last: bool = False  # results are so in memory, whatever the input is
    unwanted_results: int = 0  # further slots of the C op, which stay empty

    @property
    def result_slots(self) -> int:
        return len(self.results) + self.unwanted_results

    @cached_property
    def mutated_slots(self) -> tuple[int, ...]:
        return tuple(map(self.inputs.index, self.mutates))

    def result_count(self, inputs: Sequence[object]) -> int:
        lacks_residual = "dresidual" in self.results and inputs[-1] is None
        return len(self.results) - lacks_residual

    def fields(self, options: Options, ndims: Sequence[int | None]) -> Fields:
        """`ndims` has each input's number of axes, or None where the input is absent."""
        try:
            return self._parse(dict(zip(self.options, options, strict=True)), ndims)
        except Error as error:
            error.args = (f"{self.name}: {error}",)
            raise

    def settle(self, options: Options, ndims: Sequence[int | None]) -> Settings:
        """The options in one spelling, made only of None, numbers, strings and tuples."""
        fields = self.fields(options, ndims)
        settings = {name: fields.get(name) for name in self.options}
        for name in settings.keys() & {"activation", "norm_activation"}:
            settings[name] = parse.ACTIVATIONS[fields[name]]
        if "padding" in settings:
            pairs = tuple(zip(fields["before"], fields["after"], strict=True))
            settings["padding"] = "same" if fields["same"] else pairs
        if "padding_mode" in settings:
            settings["padding_mode"] = tuple(parse.PADDING_MODES[m] for m in fields["padding_mode"])
        if settings.get("out_dtype"):
            settings["out_dtype"] = name_of_code(fields["out_dtype"])
        return settings

    def pack(self, settings: Settings) -> Options:
        return tuple(map(settings.__getitem__, self.options))

    def input_names(self, count: int) -> tuple[str, ...]:
        return self.inputs or ("stats",) * count

    def slot_name(self, slot: int) -> str:
        if not self.inputs:
            return f"tensor {slot}"
        name = (self.inputs + self.results)[slot]
        return name if slot < len(self.inputs) or len(self.results) == 1 else f"out ({name})"

    def blame(self, slot: int, error: BaseException) -> None:
        """Completes an adapter's message, which is a sentence without its subject."""
        if isinstance(error, Error):
            error.args = (f"{self.name}: {self.slot_name(slot)} {error}",)

    def _parse(self, given: dict[str, Any], ndims: Sequence[int | None]) -> Fields:
        fields = {name: read(name, given[name]) for name, read in _SCALARS.items() if name in given}
        fields |= {_LENGTHS[name]: len(fields[name]) for name in _LENGTHS if name in fields}
        rank = self._spatial_rank(fields, ndims)
        if self.rank not in (None, rank):
            which = "weight" if "weight_layout" in fields else "x"
            raise InvalidValueError(f"{which} has {rank} spatial axes; it must have {self.rank}")
        fields |= {n: parse.per_axis(n, given[n], rank) for n in _PER_AXIS if n in given}
        if "padding" in given:
            fields |= parse.padding(given["padding"], given.get("padding_mode", "zeros"), rank)
        if given.get("split_k") is not None:
            fields["split_k"] = parse.integer("split_k", given["split_k"], bits=32)
            if fields["split_k"] < 1:
                raise InvalidValueError(f"split_k is {given['split_k']}; pass 1 or more, or None")
        if fields.get("stats_groups") == 0:
            raise InvalidValueError("stats_groups is 0; pass 1 or more, or None")
        return {name: value for name, value in fields.items() if value is not None}

    def _spatial_rank(self, fields: Fields, ndims: Sequence[int | None]) -> int:
        if "weight_layout" not in fields:
            return parse.image_rank(ndims[0] or 0, fields.get("layout"))
        weight_ndim = fields.get("weight_ndim", ndims[1])
        if weight_ndim is None:
            raise InvalidValueError("weight is None; pass a tensor")
        return parse.conv_rank(weight_ndim, fields["weight_layout"])


def _op(kind: str, inputs: str, results: str, options: str, mutates: str = "") -> Op:
    names = (tuple(words.split()) for words in (inputs, results, options, mutates))
    return Op(kind, kind, *names)  # type: ignore[arg-type]


_GEOMETRY = "layout kernel weight_layout stride padding dilation groups"
_GRADIENTS = "dx dweight dbias"

CONV = _op(
    "conv", "x weight bias residual history", "out", f"{_GEOMETRY} padding_mode upsample activation"
)
CONV1D, CONV2D, CONV3D = (replace(CONV, name=f"conv{rank}d", rank=rank) for rank in (1, 2, 3))
_FUSED_CONV = _op(
    "fused_conv",
    "x weight bias residual history norm_stats norm_weight norm_bias",
    "out stats",
    f"{' '.join(CONV.options)} norm_activation depth_to_space eps per_frame stats_groups",
)
FUSED_CONV_WITH_STATS = replace(_FUSED_CONV, name="fused_conv_with_stats")
FUSED_CONV = replace(
    _FUSED_CONV, results=("out",), options=_FUSED_CONV.options[:-1], unwanted_results=1
)
CONV_TRANSPOSE = _op("conv_transpose", "x weight bias", "out", f"{_GEOMETRY} output_padding")
CONV_BACKWARD_DATA = _op("conv_backward_data", "dy weight", "out", f"{_GEOMETRY} input_shape")
CONV_BACKWARD_WEIGHT = _op(
    "conv_backward_weight", "x dy", "out", f"{_GEOMETRY} weight_shape split_k out_dtype"
)
GROUP_NORM = _op(
    "group_norm",
    "x weight bias stats history",
    "out",
    "layout kernel num_groups eps per_frame activation padding padding_mode skip_norm",
)
GROUP_NORM_STATS = _op("group_norm_stats", "x", "out", "layout kernel num_groups eps per_frame")
MERGE_STATS = _op("merge_stats", "", "out", "kernel counts")  # the inputs are the parts
GROUP_NORM_BACKWARD = _op(
    "group_norm_backward",
    "dy x weight bias stats",
    _GRADIENTS,
    "layout kernel num_groups eps per_frame activation frozen_stats",
)
RMS_NORM = _op(
    "rms_norm", "x weight bias history", "out", "layout kernel eps activation padding padding_mode"
)
RMS_NORM_BACKWARD = _op(
    "rms_norm_backward", "dy x weight bias", _GRADIENTS, "layout kernel eps activation"
)
LAYER_NORM = replace(RMS_NORM, name="layer_norm", kind="layer_norm")
LAYER_NORM_BACKWARD = replace(
    RMS_NORM_BACKWARD, name="layer_norm_backward", kind="layer_norm_backward"
)
BATCH_NORM = _op(
    "batch_norm", "x mean var weight bias residual", "out", "layout kernel eps activation"
)
BATCH_NORM_TRAINING = _op(
    "batch_norm_training",
    "x weight bias residual running_mean running_var",
    "y mean rstd",
    "layout kernel eps activation momentum",
    mutates="running_mean running_var",
)
BATCH_NORM_BACKWARD = _op(
    "batch_norm_backward",
    "dy x weight bias mean rstd residual",
    f"{_GRADIENTS} dresidual",
    "layout kernel eps activation frozen_stats",
)
SOFTMAX = _op("softmax", "x", "out", "layout kernel scale")
COPY = _op("copy", "x", "out", "kernel")

FP16_CONV3D = replace(CONV, name="fp16_conv3d", rank=3, channels_last=True)
GROUP_NORM_STATS3D = replace(GROUP_NORM_STATS, name="group_norm_stats3d", rank=3)
GROUP_NORM_SILU_PAD3D = replace(
    GROUP_NORM, name="group_norm_silu_pad3d", rank=3, channels_last=True
)

OPS = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}
