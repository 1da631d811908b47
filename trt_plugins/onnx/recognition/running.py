"""Runs a few of a model's nodes in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.errors import first_line, import_extra
from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition.operators import MEASURING, maker_of, op_of
from trt_plugins.onnx.recognition.refusals import Keep

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes


def run(
    model: ir.Model,
    results: Sequence[ir.Value],
    feed: Mapping[ir.Value, np.ndarray],
    measure: Callable[[ir.Node], np.ndarray | None],
) -> list[np.ndarray]:
    """The results, from the nodes that lie between them and the fed values.

    `measure` gives the output of a Shape or Size node, or None to have the node run.
    """
    names: dict[ir.Value | None, str] = {None: ""}
    names |= {value: f"input{at}" for at, value in enumerate(feed)}
    nodes, constants, waiting = [], [], list(results)
    while waiting:
        value = waiting[-1]
        if value in names:
            waiting.pop()
            continue
        array = graphs.constant(value)
        if array is None and op_of(value.producer()) in MEASURING:
            array = measure(maker_of(value))
        if array is not None:
            names[value] = f"value{len(names)}"
            constants.append(onnx.numpy_helper.from_array(np.asarray(array), names[value]))
        elif missing := [x for x in maker_of(value).inputs if x is not None and x not in names]:
            waiting += missing
        else:
            node = maker_of(value)
            for output in node.outputs:
                names[output] = f"value{len(names)}"
            copy = onnx.helper.make_node(
                node.op_type,
                [names[x] for x in node.inputs],
                [names[x] for x in node.outputs],
                domain=node.domain,
            )
            copy.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
            nodes.append(copy)
    inputs = [
        onnx.helper.make_tensor_value_info(
            names[x], onnx.helper.np_dtype_to_tensor_dtype(y.dtype), y.shape
        )
        for x, y in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=names[value]) for value in results]
    versions = {node.domain: model.opset_imports.get(node.domain, 1) for node in nodes}
    part = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "part", inputs, outputs, constants),
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in versions.items()],
        ir_version=10,
    )
    onnxruntime = import_extra("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if native.DOMAIN in versions:
        options.register_custom_ops_library(native.library_path())
    try:
        opened = onnxruntime.InferenceSession(
            part.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return opened.run(None, {names[value]: array for value, array in feed.items()})
    except Exception as error:
        raise Keep(f"ONNX Runtime cannot run a part of it: {first_line(error)}") from None


def fixed_array(sizes: "Sizes", value: ir.Value) -> np.ndarray:
    """A fixed value of any size. Raises Keep if it depends on a dynamic axis."""

    def measure(node: ir.Node) -> np.ndarray:
        numbers = sizes.numbers(node.outputs[0])
        if not all(isinstance(number, int) for number in numbers):
            raise Keep(f"'{value.name}' is not shown to be right at every size")
        return np.array(numbers if node.op_type == "Shape" else numbers[0], np.int64)

    array = graphs.constant(value)
    return run(sizes.model, [value], {}, measure)[0] if array is None else array
