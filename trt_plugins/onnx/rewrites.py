"""Turns standard and mmcv nodes into ours, where ours gives what ONNX Runtime gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from trt_plugins import deconv_policy
from trt_plugins.errors import PluginError
from trt_plugins.onnx import fusions, graphs, inference
from trt_plugins.onnx.builder import END, Builder
from trt_plugins.onnx.portable.roi import FIRST_OPSET_WITHOUT_KERNEL
from trt_plugins.onnx.report import TENSORRT_LARGEST_TOP_K, Report

_CORNERS = {0: "top", 1: "bottom", 2: "left", 3: "right"}


class Keep(Exception):
    """The node stays as it is, for this reason."""


@dataclass
class Site:
    """One node that a rule looks at. The rule adds to `builder`, and changes nothing in the model."""

    node: ir.Node
    builder: Builder
    deconv: str
    allow_tf32: bool
    #: Following nodes whose work the replacement does too. The last one's outputs are replaced.
    absorbed: list[ir.Node] = field(default_factory=list)

    @property
    def inputs(self) -> list[ir.Value]:
        return graphs.inputs_of(self.node)

    def plugin(
        self, op: str, inputs: Sequence[ir.Value], outputs: int = 1, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Adds one of our nodes, which the library checks against the known shapes."""
        node = graphs.plugin_node(op, inputs, outputs, self.node.name or "", **attributes)
        self.builder.nodes.append(node)
        for value, result in zip(node.outputs, inference.plugin_results(node), strict=False):
            value.type, value.shape = result.type, result.shape
        return node.outputs


#: Gives the values that replace the outputs, or raises Keep.
Rule = Callable[[Site], Sequence[ir.Value]]


def _whole_number(node: ir.Node, name: str) -> int:
    value = graphs.attributes_of(node).get(name)
    if not isinstance(value, int | float) or value % 1:
        raise Keep(f"its {name} is {value}, expected an integer")
    return int(value)


def _carafe(site: Site) -> Sequence[ir.Value]:
    return site.plugin(
        "Carafe",
        site.inputs,
        kernel_size=_whole_number(site.node, "kernel_size"),
        group=_whole_number(site.node, "group_size"),
        scale=_whole_number(site.node, "scale_factor"),
    )


def _corner_pool(site: Site) -> Sequence[ir.Value]:
    mode = _whole_number(site.node, "mode")
    if mode not in _CORNERS:
        raise Keep(f"its mode is {mode}, expected 0 to 3")
    return site.plugin("CornerPool", site.inputs, mode=_CORNERS[mode])


def _roi_pool(site: Site) -> Sequence[ir.Value]:
    x, boxes = site.inputs
    boxes = site.builder.value(boxes).cast(DataType.FLOAT).raw
    return site.plugin("RoiMaxPool", [x, boxes], **graphs.attributes_of(site.node))


def _averaged(
    site: Site, boxes: ir.Value, levels: Sequence[ir.Value], **pyramid: Any
) -> Sequence[ir.Value]:
    node, given = site.node, graphs.attributes_of(site.node)
    if given.get("mode", "avg") != "avg" or given.get("pool_mode", 1) != 1:
        raise Keep("it takes the maximum of its samples, and ours takes their average")
    return site.plugin(
        "RoiPyramid",
        [site.builder.value(boxes).cast(DataType.FLOAT).raw, *levels],
        pooled_shape=[_whole_number(node, "output_height"), _whole_number(node, "output_width")],
        sampling_ratio=max(_whole_number(node, "sampling_ratio"), 0),
        aligned=_whole_number(node, "aligned"),
        **pyramid,
    )


def _roi_align(site: Site) -> Sequence[ir.Value]:
    if len(site.inputs) != 2:
        raise Keep(f"it has {len(site.inputs)} inputs, expected 2")
    x, boxes = site.inputs
    scale = graphs.attributes_of(site.node).get("spatial_scale", 1.0)
    return _averaged(site, boxes, [x], spatial_scales=[scale])


def _multi_level_roi_align(site: Site) -> Sequence[ir.Value]:
    given, (boxes, *levels) = graphs.attributes_of(site.node), site.inputs
    factor, strides = given.get("roi_scale_factor", 1), given.get("featmap_strides")
    if not isinstance(factor, int | float) or (factor > 0 and factor != 1):
        raise Keep(f"its roi_scale_factor is {factor}, expected 1")
    if not isinstance(strides, list | tuple) or not all(stride > 0 for stride in strides):
        raise Keep(f"its featmap_strides is {strides}, expected positive numbers")
    # A box's level is floor(log2(side / finest_scale + 1e-6)).
    finest = _whole_number(site.node, "finest_scale")
    sides = [finest * (2**level - 1e-6) for level in range(1, len(levels))]
    return _averaged(
        site,
        boxes,
        levels,
        spatial_scales=[1 / stride for stride in strides],
        area_thresholds=[side**2 for side in sides],
    )


def _max_pool(site: Site) -> Sequence[ir.Value]:
    given = graphs.attributes_of(site.node)
    if given.pop("storage_order", 0):
        raise Keep("its indices are column-major")
    if given.get("ceil_mode") and given.get("auto_pad") == "VALID":
        raise Keep("ONNX and ONNX Runtime disagree on VALID padding with ceil_mode")
    dilations = given.get("dilations", [])
    if graphs.is_same_padded(given):
        if max(dilations, default=1) > 1:
            raise Keep("ONNX and ONNX Runtime disagree on auto_pad with dilations")
        if any(map(int.__gt__, given.get("strides", []), given["kernel_shape"])):
            raise Keep("ONNX and ONNX Runtime disagree on auto_pad with a stride above the kernel")
    sizes = graphs.sizes_of(site.inputs[0])[2:] or [None] * len(dilations)
    for size, dilation, pad in zip(sizes, dilations, given.get("pads", []), strict=False):
        if pad and dilation > (size or 1):
            raise Keep("a dilated window may hold only padding, for which ONNX defines no result")
    return site.plugin("PoolND", site.inputs, 2, with_indices=1, index_scope="tensor", **given)


def _max_unpool(site: Site) -> Sequence[ir.Value]:
    x, indices, *rest = site.inputs
    given, builder = graphs.attributes_of(site.node), site.builder
    if not rest:
        return site.plugin("UnpoolND", [x, indices], index_scope="tensor", **given)
    if builder.opset < 10:
        raise Keep("its output_shape input needs opset 10")
    spatial = builder.value(rest[0]).slice([0], [2], [END])
    like = builder.filled(builder.op("Concat", [1, 1], spatial, axis=0), builder.value(x).type)
    like.raw.dtype, like.raw.shape = like.type, ir.Shape([None] * (2 + len(given["kernel_shape"])))
    return site.plugin("UnpoolND", [x, indices, like.raw], index_scope="tensor", **given)


def _is_refused(given: dict[str, Any]) -> bool:
    """Whether ONNX Runtime refuses a ConvTranspose, although ONNX and PyTorch allow it."""
    extra = given.get("output_padding", [])
    return any(map(int.__ge__, extra, given.get("strides", [1] * len(extra))))


def _lacks_a_runtime(node: ir.Node) -> bool:
    """Of a ConvTranspose. Neither TensorRT nor ONNX Runtime has one in bfloat16."""
    is_bfloat16 = any(value.dtype == DataType.BFLOAT16 for value in graphs.inputs_of(node))
    return is_bfloat16 or _is_refused(graphs.attributes_of(node))


def _check_same_padding(given: dict[str, Any], kernel: Sequence[int | None]) -> None:
    """ONNX asks for the input's size times the stride. ONNX Runtime stops where the kernel does."""
    strides = given.get("strides", [])
    axes = zip(
        strides,
        kernel or [None] * len(strides),
        given.get("dilations", [1] * len(strides)),
        given.get("output_padding", [0] * len(strides)),
        strict=False,
    )
    for stride, size, dilation, extra in axes:
        if stride > ((size or 1) - 1) * dilation + 1 + extra:
            raise Keep("ONNX and ONNX Runtime disagree on auto_pad with a stride above the kernel")


def _conv_transpose(site: Site) -> Sequence[ir.Value]:
    node, given = site.node, graphs.attributes_of(site.node)
    weight_shape = graphs.sizes_of(site.inputs[1])
    kernel = given.get("kernel_shape") or weight_shape[2:]
    activation, site.absorbed = fusions.activation_after(node)
    neighbours = [*node.predecessors(), *[node, *site.absorbed][-1].successors()]
    if reason := deconv_policy.why_kept(
        site.deconv,
        given.get("group", 1),
        weight_shape,
        given.get("strides", 1),
        is_refused=_lacks_a_runtime(node),
        is_quantised=any(
            other.op_type in ("QuantizeLinear", "DequantizeLinear") for other in neighbours
        ),
    ):
        raise Keep(reason)
    if given.get("output_shape"):
        if not kernel:
            raise Keep("it has an output_shape, and the file does not give its kernel's rank")
        given["output_shape"], given["pads"] = given["output_shape"][-len(kernel) :], []
    elif graphs.is_same_padded(given) and not _is_refused(given):
        _check_same_padding(given, kernel)
    return site.plugin(
        "Deconv", site.inputs, activation=activation, allow_tf32=int(site.allow_tf32), **given
    )


def _top_k(site: Site) -> Sequence[ir.Value]:
    scores, given = site.inputs[0], graphs.attributes_of(site.node)
    is_along_rows = len(graphs.sizes_of(scores)) == 2 and given.get("axis", -1) in (-1, 1)
    if scores.dtype != DataType.FLOAT or not is_along_rows or not given.get("largest", 1):
        raise Keep("ours takes only the largest values in each row of a float32 matrix")
    return site.plugin("TopScores", [scores], 2, count=graphs.top_k_count(site.node))


_RULES: dict[tuple[str, str], Rule] = {
    ("mmcv", "MMCVCARAFE"): _carafe,
    ("mmcv", "MMCVCARAFENaive"): _carafe,
    ("mmcv", "MMCVCornerPool"): _corner_pool,
    ("mmcv", "MMCVRoiAlign"): _roi_align,
    ("mmdeploy", "MMCVRoiAlign"): _roi_align,
    ("mmdeploy", "MMCVMultiLevelRoiAlign"): _multi_level_roi_align,
    ("", "MaxRoiPool"): _roi_pool,
    ("", "MaxPool"): _max_pool,
    ("", "MaxUnpool"): _max_unpool,
    ("", "ConvTranspose"): _conv_transpose,
    ("", "TopK"): _top_k,
}


def is_candidate(node: ir.Node) -> bool:
    """Whether a rule would look at this node. A MaxPool without indices runs well everywhere,
    and so does a TopK within TensorRT's limit.
    """
    if graphs.is_standard(node, "TopK"):
        return graphs.top_k_count(node) > TENSORRT_LARGEST_TOP_K
    if graphs.is_standard(node, "MaxPool"):
        return any(map(graphs.is_used, node.outputs[1:]))
    return (node.domain, node.op_type) in _RULES


def cannot_run(node: ir.Node, opset: int) -> bool:
    """Whether a standard node must pass through ours to reach a form that the runtimes run."""
    if graphs.is_standard(node, "MaxRoiPool"):
        return opset >= FIRST_OPSET_WITHOUT_KERNEL
    return graphs.is_standard(node, "ConvTranspose") and _lacks_a_runtime(node)


def _check_ports(site: Site) -> None:
    if not site.inputs or not site.node.outputs:
        raise Keep("it has no input or no output")
    if graphs.is_standard(site.node, "ConvTranspose"):
        # Its inputs are of one type, and the weight's is nearly always known.
        dtype = next((value.dtype for value in site.inputs if value.dtype), None)
    else:
        dtype = site.inputs[0].dtype
    # mmcv's nodes hide the types of all that follows them, and run nowhere as they are.
    if dtype is None and site.node.domain not in graphs.MMCV_DOMAINS:
        raise Keep("the file does not give its type")
    if dtype is not None and dtype not in graphs.FEATURE_TYPES:
        raise Keep("its type is not float32, float16 or bfloat16")


def _apply(rule: Rule, site: Site, report: Report) -> None:
    label = graphs.label(site.node)
    try:
        _check_ports(site)
        new_values = rule(site)
        old_values = [site.node, *site.absorbed][-1].outputs
        if len(old_values) != len(new_values):
            raise Keep(f"it has {len(old_values)} outputs, expected {len(new_values)}")
    except (Keep, PluginError) as reason:
        report.kept.append(f"{label}: {reason}")
        for unused in site.builder.take_nodes():
            for at in range(len(unused.inputs)):
                unused.replace_input_with(at, None)
        return
    new_nodes = site.builder.take_nodes()
    results = {old: new for old, new in zip(old_values, new_values, strict=True) if old.name}
    graphs.replace([site.node, *site.absorbed], new_nodes, results)
    report.replaced.append(f"{label} by {next(filter(graphs.is_ours, new_nodes)).op_type}")


def to_plugins(
    model: ir.Model,
    report: Report,
    deconv: str,
    allow_tf32: bool,
    wanted: Callable[[ir.Node], bool],
) -> None:
    """Rewrites the `wanted` nodes in place, and reports each as replaced or kept."""
    inference.infer_types(model)
    for node in list(model.graph.all_nodes()):
        if is_candidate(node) and wanted(node) and node.op_identifier() not in model.functions:
            site = Site(node, Builder(graphs.opset(model)), deconv, allow_tf32)
            _apply(_RULES[node.domain, node.op_type], site, report)
    graphs.tidy(model)


def to_top_scores(model: ir.Model) -> None:
    """Rewrites each TopK that ours can do. The CUDA provider gives a whole row to one block."""
    inference.infer_types(model)
    for node in list(model.graph.all_nodes()):
        if graphs.is_standard(node, "TopK") and graphs.top_k_count(node):
            site = Site(node, Builder(graphs.opset(model)), "never", allow_tf32=False)
            _apply(_top_k, site, Report(""))
    graphs.tidy(model)
