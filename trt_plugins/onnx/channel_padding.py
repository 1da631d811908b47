"""Pads a half-precision correlation with channels of zeros, and the next layers' weights with it.

Tensor cores read channels in runs of 8. cuDNN copies any other map to a padded one, before each layer.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import graphs

_RUN, _LARGEST_MULTIPLE = 8, 64
# The axis of each layer's weight that runs over its input channels.
_INPUT_AXES = {("", "Conv"): 1, ("", "ConvTranspose"): 0, (native.DOMAIN, "Deconv"): 0}


@dataclass
class _Readers:
    """Where a correlation's channels go."""

    #: The correlation's result, and those of the Concats that hold it.
    values: list[ir.Value] = field(default_factory=list)
    #: Each layer, with the position among its input channels at which the correlation's end.
    layers: list[tuple[ir.Node, int]] = field(default_factory=list)


def _channels(value: ir.Value) -> int | None:
    sizes = graphs.sizes_of(value)
    return sizes[1] if len(sizes) == 4 else None


def _follow(value: ir.Value, end: int, readers: _Readers) -> bool:
    """Fills in `readers`. False if anything reads the value that could tell it was padded."""
    if value.is_graph_output() or value in readers.values or not _channels(value):
        return False
    readers.values.append(value)
    for node, position in value.uses():
        given = graphs.attributes_of(node)
        if node.graph is not value.graph:
            return False
        if graphs.is_standard(node, "Concat") and given["axis"] in (1, -3):
            ahead = [_channels(other) for other in graphs.inputs_of(node)[:position]]
            if None in ahead or not _follow(
                node.outputs[0], end + sum(filter(None, ahead)), readers
            ):
                return False
        elif (
            (node.domain, node.op_type) in _INPUT_AXES
            and position == 0
            and given.get("group", 1) == 1
            and not given.get("channels_last")
            and graphs.constant_tensor(node.inputs[1]) is not None
        ):
            readers.layers.append((node, end))
        else:
            return False
    return True


def _best_multiple(count: int, readers: _Readers) -> int:
    """The least `channel_multiple` that gives the most layers whole runs."""
    widths = [_channels(graphs.inputs_of(layer)[0]) or 0 for layer, _ in readers.layers]

    def served(multiple: int) -> int:
        return sum((width + -count % multiple) % _RUN == 0 for width in widths)

    small = (multiple for multiple in range(1, _LARGEST_MULTIPLE + 1) if -count % multiple < _RUN)
    return max(small, key=served)


def _pad_weight(layer: ir.Node, end: int, added: int) -> None:
    old = graphs.inputs_of(layer)[1]
    weight, graph = graphs.constant(old), layer.graph
    assert weight is not None and graph is not None
    axis = _INPUT_AXES[layer.domain, layer.op_type]
    padded = graphs.constant_node(np.insert(weight, [end] * added, np.zeros(1, weight.dtype), axis))
    graph.insert_before(layer, padded)
    layer.replace_input_with(1, padded.outputs[0])
    graphs.drop_if_unused(old)


def pad_correlations(model: ir.Model) -> None:
    """Changes the model in place. Its types and shapes must have been inferred."""
    for node in list(filter(graphs.is_ours, model.graph.all_nodes())):
        given, result, readers = graphs.attributes_of(node), node.outputs[0], _Readers()
        is_half = result.dtype in graphs.HALF_TYPES
        is_plain = not given.get("channels_last") and given.get("channel_multiple", 1) == 1
        count = _channels(result) if node.op_type == "Correlation" else None
        if not (count and is_half and is_plain and _follow(result, count, readers)):
            continue
        multiple = _best_multiple(count, readers)
        if not (added := -count % multiple):
            continue
        graphs.update_attributes(node, channel_multiple=multiple)
        for value in readers.values:
            sizes = list(value.shape or ())
            value.shape = ir.Shape([sizes[0], (_channels(value) or 0) + added, *sizes[2:]])
        for layer, end in readers.layers:
            _pad_weight(layer, end, added)
