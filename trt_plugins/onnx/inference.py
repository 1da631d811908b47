"""Fills in the types and shapes that a file leaves out.

ONNX's inference of a whole model stops at each of our nodes and must serialise every weight. This
asks about one node at a time, so it needs one walk and no large tensor, whatever the model's size.
"""

import contextlib
import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.onnx.storage import SMALL_TENSOR

_POOLS = ("MaxPool", "AveragePool", "LpPool")
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def infer_types(model: ir.Model) -> None:
    """Sets `type` and `shape` on every value where they can be known. What the file states stays.

    Raises a PluginError if one of our nodes has attributes or inputs that its op refuses.
    """
    _infer_graph(model.graph, model)


def plugin_results(node: ir.Node) -> list[ir.Value]:
    """Typed stand-ins for the outputs of one of our nodes, or none if an input's rank is unknown."""
    checked = native.Node(node.op_type, graphs.attributes_of(node))
    known = [found for found in map(graphs.tensor_type, graphs.inputs_of(node)) if found]
    if len(known) < len(graphs.inputs_of(node)):
        return []
    return [graphs.typed_value("", result) for result in checked.infer(known)]


def _infer_graph(graph: ir.Graph, model: ir.Model) -> None:
    for node in graph:
        if graphs.is_standard(node, "If", "Loop", "Scan"):
            results = _through_subgraphs(node, model)
        elif graphs.is_ours(node):
            results = _through_library(node)
        elif all(map(_is_described, node.outputs)):
            continue
        elif graphs.is_standard(node, "Constant"):
            tensor = graphs.constant_tensor(node.outputs[0])
            results = [] if tensor is None else [_stand_in(tensor.dtype, list(tensor.shape))]
        else:
            results = _through_onnx(node, model)
        for value, result in zip(node.outputs, results, strict=False):
            _learn(value, result)


def _is_described(value: ir.Value) -> bool:
    if value.type is None or value.shape is None:
        return False
    return not any(map(_is_anonymous, value.shape))


def _is_anonymous(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value is None


def _stand_in(dtype: ir.DataType | None, sizes: Sequence[object] | None) -> ir.Value:
    return ir.Value(
        type=None if dtype is None else ir.TensorType(dtype),
        shape=None if sizes is None else ir.Shape(sizes),  # type: ignore[arg-type]
    )


def _learn(value: ir.Value, result: ir.Value) -> None:
    if value.name == "":
        return
    value.type = value.type or result.type
    if value.shape is None:
        value.shape = result.shape if value.type else None
    elif len(value.shape) == len(result.shape or ()) and not value.is_graph_output():
        pairs = zip(value.shape, result.shape or (), strict=True)
        value.shape = ir.Shape([new if _is_anonymous(old) else old for old, new in pairs])


def _learn_ranks_of_inputs(node: ir.Node) -> None:
    """The TorchScript exporter loses ranks at free sizes. Most of our ports allow only one."""
    if (op := native.op_table().get(node.op_type)) is None:
        return
    kernel = graphs.attributes_of(node).get("kernel_shape")
    for at, value in enumerate(graphs.inputs_of(node)):
        if value.type and value.shape is None and value.producer():
            port = op.input(at)
            if port.least_rank == port.most_rank:
                value.shape = ir.Shape([None] * port.least_rank)
            elif isinstance(kernel, Sequence) and kernel:
                value.shape = ir.Shape([None] * (2 + len(kernel)))


def _through_library(node: ir.Node) -> list[ir.Value]:
    _learn_ranks_of_inputs(node)
    try:
        results = plugin_results(node)
    except PluginError as error:
        raise PluginError(f"{graphs.label(node)} is not valid: {error}") from None
    if results and len(results) != len(node.outputs):
        raise PluginError(
            f"{graphs.label(node)} has {len(node.outputs)} outputs, expected {len(results)}"
        )
    return results


def _through_onnx(node: ir.Node, model: ir.Model) -> list[ir.Value]:
    """Asks ONNX about a copy of the node, whose values are named by their position."""
    nested = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
    if any(attribute.type in nested for attribute in node.attributes.values()):
        return []
    if any(value.type is None for value in graphs.inputs_of(node)):
        is_cast = graphs.is_standard(node, "Cast")
        return [_stand_in(_cast_type(node), None)] if is_cast else []
    copy, types, data = ir.serde.serialize_node(node), {}, {}
    for at, value in enumerate(node.inputs):
        if value is not None:
            copy.input[at] = name = f"input{at}"
            types[name] = ir.serde.serialize_value(value).type
            tensor = graphs.constant_tensor(value)
            has_numbers = tensor is not None and tensor.dtype != ir.DataType.STRING
            if tensor is not None and has_numbers and tensor.nbytes < SMALL_TENSOR:
                data[name] = ir.serde.serialize_tensor(tensor)
    copy.output[:] = [name and f"output{at}" for at, name in enumerate(copy.output)]

    found: dict[str, onnx.TypeProto] = {}
    version = graphs.opset(model) if node.domain == "" else model.opset_imports.get(node.domain, 0)
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    with contextlib.suppress(*_REFUSALS):
        schema = None
        if node.op_identifier() not in model.functions:
            if not onnx.defs.has(node.op_type, version, node.domain):
                return []
            schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        if schema is not None and schema.has_type_and_shape_inference_function:
            found = onnx.shape_inference.infer_node_outputs(
                schema, copy, types, data, opset_imports=imports
            )
        else:
            found = _infer_call(copy, types, imports, model)
    results = []
    for name in copy.output:
        described = found.get(name, onnx.TypeProto())
        if described.HasField("tensor_type") and not described.tensor_type.elem_type:
            described = onnx.TypeProto()
        result = ir.Value()
        with contextlib.suppress(NotImplementedError, ir.serde.SerdeError):
            result.type = ir.serde.deserialize_type_proto_for_type(described)
            result.shape = ir.serde.deserialize_type_proto_for_shape(described)
        if result.shape is not None and _has_disputed_sizes(node):
            spatial = [_size_in_onnx_runtime(node, at) for at in range(len(result.shape) - 2)]
            result.shape = ir.Shape([*result.shape[:2], *spatial])
        results.append(result)
    return results


def _cast_type(node: ir.Node) -> ir.DataType | None:
    return next((dtype for dtype in ir.DataType if dtype == node.attributes["to"].value), None)


def _has_disputed_sizes(node: ir.Node) -> bool:
    """Whether ONNX may predict other spatial sizes than ONNX Runtime gives."""
    if not graphs.is_standard(node, "ConvTranspose", *_POOLS):
        return False
    given = graphs.attributes_of(node)
    return bool(given.get("ceil_mode")) or (
        graphs.is_same_padded(given) and "output_shape" not in given
    )


def _size_in_onnx_runtime(node: ir.Node, axis: int) -> int | None:
    """Of one spatial axis of such a node's output, if that is known."""
    given, operands = graphs.attributes_of(node), graphs.inputs_of(node)
    sizes = graphs.sizes_of(operands[0])[2:]
    kernel = given.get("kernel_shape") or graphs.sizes_of(operands[-1])[2:]
    if not axis < len(sizes) == len(kernel):
        return None
    size, taps = sizes[axis], kernel[axis]
    if size is None or taps is None:
        return None

    def setting(name: str, default: int) -> int:
        return int(dict(enumerate(given.get(name, ()))).get(axis, default))

    stride, begin = max(setting("strides", 1), 1), setting("pads", 0)
    span = (taps - 1) * setting("dilations", 1) + 1
    if node.op_type == "ConvTranspose":
        return min(size * stride, (size - 1) * stride + span + setting("output_padding", 0))
    if graphs.is_same_padded(given):
        return math.ceil(size / stride) if span == taps else None
    # With ceil_mode, the last window is dropped if it would start in the padding.
    padding = sum(given.get("pads", [])[axis :: len(sizes)])
    count = math.ceil((size + padding - span) / stride) + 1
    return count - ((count - 1) * stride >= size + begin)


def _infer_call(
    call: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    imports: list[onnx.OperatorSetIdProto],
    model: ir.Model,
) -> dict[str, onnx.TypeProto]:
    """For a local function, or a standard operator that ONNX defines as a function."""
    inputs = [onnx.helper.make_value_info(*entry) for entry in types.items()]
    alone = onnx.helper.make_model(
        onnx.helper.make_graph([call], "call", inputs, []),
        opset_imports=imports,
        functions=[
            ir.serde.serialize_function(function) for function in _needed_by(call, model).values()
        ],
    )
    found = {
        info.name: info.type for info in onnx.shape_inference.infer_shapes(alone).graph.value_info
    }
    # ONNX invents names for unknown sizes, which would clash with those from the next call.
    for described in found.values():
        for size in described.tensor_type.shape.dim:
            if size.HasField("dim_param"):
                size.ClearField("dim_param")
    return found


def _needed_by(call: onnx.NodeProto, model: ir.Model) -> dict[ir.OperatorIdentifier, ir.Function]:
    needed, waiting = {}, [(call.domain, call.op_type, call.overload)]
    while waiting:
        if (key := waiting.pop()) in model.functions and key not in needed:
            needed[key] = model.functions[key]
            waiting += [node.op_identifier() for node in needed[key].all_nodes()]
    return needed


def _common(first: ir.Value, second: ir.Value) -> ir.Value:
    """What holds for a value that may be either of these."""
    result = ir.Value(type=first.type or second.type)
    if None not in (first.shape, second.shape):
        a, b = graphs.sizes_of(first), graphs.sizes_of(second)
        if len(a) == len(b):
            result.shape = ir.Shape([x if x == y else None for x, y in zip(a, b, strict=True)])
    return result


def _rank_only(value: ir.Value, more_axes: int = 0) -> ir.Value:
    shape = None if value.shape is None else ir.Shape([None] * (len(value.shape) + more_axes))
    return ir.Value(type=value.type, shape=shape)


def _through_subgraphs(node: ir.Node, model: ir.Model) -> list[ir.Value]:
    if node.op_type == "If":
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        for branch in branches:
            _infer_graph(branch, model)
        return list(map(_common, branches[0].outputs, branches[1].outputs))

    body, is_loop = node.attributes["body"].as_graph(), node.op_type == "Loop"
    if not is_loop and graphs.opset(model) < 9:
        _infer_graph(body, model)
        return []
    # A Loop's first two inputs and its body's first output count and end the steps.
    first = 2 if is_loop else 0
    last = len(node.inputs) - (0 if is_loop else node.attributes["num_scan_inputs"].as_int())
    for at, (outer, inner) in enumerate(zip(node.inputs, body.inputs, strict=False)):
        if outer is not None and at >= first:
            # What a Loop carries may change its shape, and even its rank, from step to step.
            _learn(
                inner, ir.Value(type=outer.type) if is_loop else _rank_only(outer, -(at >= last))
            )
    _infer_graph(body, model)
    given, returned = node.inputs[first:last], list(body.outputs)[int(is_loop) :]
    carried = [
        _rank_only(_common(start or end, end)) for start, end in zip(given, returned, strict=False)
    ]
    return carried + [_rank_only(value, 1) for value in returned[len(given) :]]
