import collections
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from trt_plugins.onnx import graphs

TENSORRT_LARGEST_TOP_K = 3840
_TENSORRT_MOST_AXES = 8


@dataclass
class Report:
    """What `export` or `convert` wrote. Printing it gives a summary.

    Attributes:
        path: The file.
        plugin_nodes: How many nodes of each of our ops the file has.
        replaced: What was replaced, and how it was checked.
        kept: What might have been replaced and was not, with the reason.
        rejected_by_tensorrt: Remaining nodes that TensorRT is known to reject, with the reason.
        max_difference: The largest absolute difference between the file's outputs and the model's.
        unchecked: Why `max_difference` is None, after an export.
        foreign_nodes: How many nodes are neither standard nor ours, by `domain::op`. Each needs its
            own library.
        checked_on: The inputs on which the file and the model were compared.
        departures: Where the file differs from the model by more than rounding explains.
        not_compared: What the check would have compared and could not, with the reason.
        fused: Each node of ours that took over the work of the nodes after it.
        lookups: Whether each captured lookup stores its volume, and the memory that the volume takes.
        repaired: Each input of our nodes that another tool had made half precision, and that is
            float32 again.
    """

    path: str
    plugin_nodes: dict[str, int] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    rejected_by_tensorrt: list[str] = field(default_factory=list)
    max_difference: float | None = None
    unchecked: str | None = None
    foreign_nodes: dict[str, int] = field(default_factory=dict)
    checked_on: list[str] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    lookups: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)

    def describe(self, model: ir.Model) -> None:
        """Fills in the node counts and `rejected_by_tensorrt`, from the finished `model`."""
        nodes = list(graphs.every_node(model))
        self.foreign_nodes = dict(
            collections.Counter(
                f"{node.domain or 'ai.onnx'}::{node.op_type}"
                for node in nodes
                if _is_foreign(node, model)
            )
        )
        self.plugin_nodes = dict(
            collections.Counter(node.op_type for node in nodes if graphs.is_ours(node))
        )
        reasons = [(node, _tensorrt_objection(node)) for node in nodes]
        self.rejected_by_tensorrt = [
            f"{graphs.label(node)}: {reason}" for node, reason in reasons if reason
        ]

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {op}" for op, count in self.plugin_nodes.items())
        lines = [f"Wrote {self.path}", f"Plugin nodes: {counts or 'none'}"]
        if self.foreign_nodes:
            foreign = ", ".join(f"{count} {op}" for op, count in self.foreign_nodes.items())
            lines.append(f"Foreign nodes, which need their own library: {foreign}")
        for title, entries in (
            ("Repaired", self.repaired),
            ("Replaced", self.replaced),
            ("Lookup", self.lookups),
            ("Fused", self.fused),
            ("Kept", self.kept),
            ("TensorRT rejects", self.rejected_by_tensorrt),
            ("Not compared", self.not_compared),
            ("WRONG", self.departures),
        ):
            lines += [f"{title}: {entry}" for entry in entries]
        if self.max_difference is not None:
            lines.append(f"Compared on: {'; '.join(self.checked_on)}")
            lines.append(f"Largest difference from the model: {self.max_difference:.3g}")
        if self.unchecked:
            lines.append(f"Not checked against the model: {self.unchecked}")
        return "\n".join(lines)


def _is_foreign(node: ir.Node, model: ir.Model) -> bool:
    is_call = node.op_identifier() in model.functions
    return not (graphs.is_ours(node) or is_call or onnx.defs.has(node.op_type, node.domain))


def _tensorrt_objection(node: ir.Node) -> str | None:
    """As of TensorRT 10.15's list of operators."""
    if node.domain == "mmcv":
        return "it is one of mmcv's own nodes"
    if graphs.is_standard(node, "MaxRoiPool", "MaxUnpool", "Col2Im"):
        return "it has no such operator"
    if graphs.is_standard(node, "GridSample") and any(
        len(graphs.sizes_of(value)) > 4 for value in graphs.inputs_of(node)
    ):
        return "it samples only 4-D tensors"
    if any(len(value.shape or ()) > _TENSORRT_MOST_AXES for value in node.outputs):
        return f"its tensors have at most {_TENSORRT_MOST_AXES} axes"
    if graphs.is_standard(node, "ConvTranspose") and ir.DataType.BFLOAT16 in (
        value.dtype for value in graphs.inputs_of(node)
    ):
        return "it has no such layer in bfloat16"
    if graphs.is_standard(node, "TopK") and graphs.top_k_count(node) > TENSORRT_LARGEST_TOP_K:
        return f"it takes at most {TENSORRT_LARGEST_TOP_K} values"
    if graphs.is_standard(node, "MaxPool", "AveragePool"):
        if any(map(graphs.is_used, node.outputs[1:])):
            return "it gives no pooling indices"
        if set(graphs.attributes_of(node).get("dilations") or [1]) != {1}:
            return "it has no dilated pooling"
    return None
