"""What is known of a model's values before it runs: their readers, shapes and constants."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from dlops.errors import InvalidValueError

# An extent is a number, a symbol, or None if nothing is known of it.
Shape = tuple[int | str | None, ...]

# What exporters leave between a stored tensor and its use.
_FOLDED = {"Cast", "CastLike", "Constant", "ConstantOfShape", "Identity", "Reshape", "Unsqueeze"}
# Shape inference reads the values of only such small tensors, which may be shapes or scales.
_SMALL_ELEMENTS = 64


def is_op(node: NodeProto | None, *types: str) -> bool:
    return node is not None and node.op_type in types and node.domain in ("", "ai.onnx")


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def inner_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """Those of the bodies of an If, Loop or Scan, at any depth."""
    for attribute in node.attribute:
        for body in (attribute.g, *attribute.graphs):
            for inner in body.node:
                yield inner
                yield from inner_nodes(inner)


def reads(node: NodeProto) -> list[str]:
    """A body reads the values around it without listing them as inputs."""
    return [name for reader in (node, *inner_nodes(node)) for name in reader.input if name]


def _hide_group_norms(graph: GraphProto) -> None:
    """The checker refuses the deprecated form, which ONNX Runtime still runs."""
    for outer in graph.node:
        for node in (outer, *inner_nodes(outer)):
            if is_op(node, "GroupNormalization"):
                node.op_type = "InstanceNormalization"
                del node.attribute[:]


def _inferred(model: ModelProto, has_per_group_parameters: bool) -> GraphProto:
    """Checked and inferred without the weights, which may pass protobuf's limit of 2 GB."""
    graph = model.graph
    small = [t for t in graph.initializer if np.prod(t.dims) <= _SMALL_ELEMENTS]
    listed = {value.name for value in (*graph.input, *small)}
    weights = [
        helper.make_tensor_value_info(t.name, t.data_type, t.dims)
        for t in graph.initializer
        if t.name not in listed
    ]
    outline = helper.make_graph(
        *(graph.node, "outline", [*graph.input, *weights], graph.output, small),
        value_info=graph.value_info,
        sparse_initializer=graph.sparse_initializer,
    )
    if has_per_group_parameters:
        _hide_group_norms(outline)
    skeleton = helper.make_model(outline, opset_imports=model.opset_import)
    try:
        onnx.checker.check_model(skeleton)
        return onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InvalidValueError(f"rewrite: the model is not valid ONNX: {error}") from error


def _extent(dim: Any) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return dim.dim_param if dim.dim_param.isidentifier() else None  # some exporters write "?"


class Graph:
    """An index of the main graph as it was given."""

    def __init__(self, model: ModelProto) -> None:
        # In these opsets, GroupNormalization has a scale and a bias for each group.
        self.has_per_group_parameters = any(
            entry.domain in ("", "ai.onnx") and 18 <= entry.version < 21
            for entry in model.opset_import
        )
        self._graph, inferred = model.graph, _inferred(model, self.has_per_group_parameters)
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.value_info = list(inferred.value_info)
        values = (*inferred.input, *inferred.value_info, *inferred.output)
        self._types = {value.name: value.type.tensor_type for value in values}
        # A caller may replace an initializer that is an input too.
        inputs = {value.name for value in self._graph.input}
        self._stored = {t.name: t for t in self._graph.initializer if t.name not in inputs}
        self._producers = {name: node for node in self._graph.node for name in node.output if name}
        self._outputs = {value.name for value in self._graph.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self._graph.node:
            for name in reads(node):
                self._readers[name].append(node)

    def producer(self, name: str, *types: str) -> NodeProto | None:
        node = self._producers.get(name)
        return node if is_op(node, *types) else None

    def readers(self, name: str) -> list[NodeProto]:
        """None of an output of the graph, since nothing can be fused across it."""
        return [] if name in self._outputs else self._readers[name]

    def only_reader(self, name: str, *types: str) -> NodeProto | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and is_op(readers[0], *types) else None

    def dtype(self, name: str) -> int:
        if name in self._stored:
            return int(self._stored[name].data_type)
        known = self._types.get(name)
        return int(known.elem_type if known else onnx.TensorProto.UNDEFINED)

    def shape(self, name: str) -> Shape | None:
        if name in self._stored:
            return tuple(self._stored[name].dims)
        known = self._types.get(name)
        return tuple(map(_extent, known.shape.dim)) if known and known.HasField("shape") else None

    def constant(self, name: str) -> np.ndarray | None:
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        if (node := self.producer(name, *_FOLDED)) is None:
            return None
        inputs = {source: self.constant(source) for source in node.input}
        if any(value is None for value in inputs.values()):
            return None
        function = helper.make_function(
            *("", "fold", list(inputs), [name], [node]),
            opset_imports=[helper.make_opsetid(*entry) for entry in self._opsets.items()],
        )
        evaluator: Any = ReferenceEvaluator(function)
        return np.asarray(evaluator.run(None, inputs, attributes={})[0])

    def store(self, values: np.ndarray, like: str, role: str) -> str:
        """Adds an initializer with the type of the value `like`, and returns its name."""
        name = f"{like}.{role}"
        while name in self._types or name in self._stored or name in self._producers:
            name += "_"
        dtype = helper.tensor_dtype_to_np_dtype(self.dtype(like))
        self._stored[name] = numpy_helper.from_array(values.astype(dtype), name)
        self._graph.initializer.append(self._stored[name])
        return name
