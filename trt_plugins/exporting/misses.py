"""Lists the blocks that look like ours, and that neither capture nor the graph's passes replaced."""

import onnx_ir as ir

from trt_plugins.capture.exporting import ExportCapture
from trt_plugins.capture.names import with_advice
from trt_plugins.capture.suspects import mark_of
from trt_plugins.onnx import graphs

# A block was found in the graph if one of these nodes of its own is gone.
_ARITHMETIC = ("Mul", "MatMul", "Einsum", "GridSample", "MaxRoiPool", "MaxUnpool")
_AFTER_THE_PRODUCTS = (
    "AveragePool",
    "Cast",
    "Div",
    "Mul",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_REASON = (
    "its name is like one of ours, but no rule fits it, and no node of ours came of its arithmetic"
)


def _origin_of(node: ir.Node) -> str:
    return f"{node.name} {node.metadata_props.get('pkg.torch.onnx.stack_trace')}"


def _volume_builders(model: ir.Model) -> set[ir.Node]:
    """The nodes that lead to our lookups' stored volumes, back to the products. They are meant to stay."""
    lookups = [
        node
        for node in graphs.every_node(model)
        if graphs.is_ours(node) and node.op_type == "VolumeLookup"
    ]
    waiting, builders = [level for node in lookups for level in node.inputs[1:]], set()
    while waiting:
        value = waiting.pop()
        node = value.producer() if value else None
        if node is not None and node not in builders:
            builders.add(node)
            waiting += node.inputs[:1] if node.op_type in _AFTER_THE_PRODUCTS else ()
    return builders


class Misses:
    """Make it just before the passes run, since it notes which nodes each block has."""

    def __init__(self, capture: ExportCapture, model: ir.Model) -> None:
        self._capture, self._model = capture, model
        origins = [(node, _origin_of(node)) for node in graphs.every_node(model)]
        self._nodes = {
            label: [node for node, origin in origins if mark_of(label) in origin]
            for label in capture.suspects.within
        }

    def _found(self) -> set[str]:
        suspects, remaining = self._capture.suspects, set(graphs.every_node(self._model))
        found, builders = set(suspects.served), _volume_builders(self._model)
        for label, nodes in self._nodes.items():
            gone = [node for node in nodes if node not in remaining]
            was_replaced = any(node.op_type in _ARITHMETIC or node.domain for node in gone)
            if was_replaced or any(graphs.is_ours(node) or node in builders for node in nodes):
                found |= suspects.within[label]
        return found

    def lines(self) -> list[str]:
        """Call it once the passes have run."""
        found, ledger = self._found(), self._capture.ledger
        listed = {label for label, _ in ledger.calls}
        return [
            *ledger.kept(but=found - self._capture.suspects.served),
            *(
                f"{label}: {with_advice(_REASON, label.rpartition('.')[2])}"
                for label, nodes in self._nodes.items()
                if nodes and label not in found | listed
            ),
        ]
