"""Turns standard and mmcv nodes into ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import END, Builder
from trt_plugins.onnx.report import Report

DECONV_POLICIES = ("auto", "always", "never")
_FEATURE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Keep(Exception):
    """The node stays as it is, for this reason."""


@dataclass
class Site:
    node: NodeProto
    graph: Builder
    deconv: str
    allow_tf32: bool
    #: The values that this graph, and not one nested in it, computes.
    local: set[str]
    #: A following node that the replacement also does the work of.
    absorbed: NodeProto | None = None

    def plugin(
        self, op: str, inputs: list[str], outputs: list[str] | None = None, **attributes: object
    ) -> NodeProto:
        return graphs.plugin_node(
            op, inputs, outputs or list(self.node.output), self.node.name, **attributes
        )


def _carafe(site: Site) -> NodeProto:
    given = graphs.attributes_of(site.node)
    if given["scale_factor"] % 1:
        raise Keep(f"its scale_factor {given['scale_factor']} is not an integer")
    settings = {
        "kernel_size": given["kernel_size"],
        "group": given["group_size"],
        "scale": int(given["scale_factor"]),
    }
    return site.plugin("Carafe", list(site.node.input), **settings)


def _corner_pool(site: Site) -> NodeProto:
    mode = dict(enumerate(("top", "bottom", "left", "right")))[
        graphs.attributes_of(site.node)["mode"]
    ]
    return site.plugin("CornerPool", list(site.node.input), mode=mode)


def _roi_pool(site: Site) -> NodeProto:
    x, boxes = site.node.input
    return site.plugin(
        "RoiMaxPool",
        [x, site.graph.value(boxes).cast(TensorProto.FLOAT).name],
        **graphs.attributes_of(site.node),
    )


def _max_pool(site: Site) -> NodeProto | None:
    given = graphs.attributes_of(site.node)
    with_indices = len(site.node.output) > 1 and site.graph.facts.is_used(site.node.output[1])
    if not with_indices:
        return None
    if given.pop("storage_order", 0):
        raise Keep("its indices are column-major")
    return site.plugin(
        "PoolND", list(site.node.input), with_indices=1, index_scope="tensor", **given
    )


def _max_unpool(site: Site) -> NodeProto:
    x, indices, *sizes = filter(None, site.node.input)
    like, graph = [], site.graph
    if sizes:
        if graph.facts.opset < 10 or x not in graph.facts.types:
            raise Keep("its output_shape input needs opset 10 and a known type")
        spatial = graph.value(sizes[0]).slice([0], [2], [END])
        like = [
            graph.filled(graph.op("Concat", [1, 1], spatial, axis=0), graph.facts.types[x]).name
        ]
    return site.plugin(
        "UnpoolND", [x, indices, *like], index_scope="tensor", **graphs.attributes_of(site.node)
    )


def _activation(site: Site) -> tuple[str, NodeProto | None]:
    facts, output = site.graph.facts, site.node.output[0]
    if output in facts.results or len(facts.consumers[output]) != 1:
        return "none", None
    (follower,) = facts.consumers[output]
    if follower.output[0] not in site.local:
        return "none", None
    if graphs.is_standard(follower, "Relu"):
        return "relu", follower
    if graphs.is_standard(follower, "Clip") and follower.input[0] == output:
        given = graphs.attributes_of(follower)
        bounds = [facts.constant(name) for name in follower.input[1:]] or [
            given.get("min"),
            given.get("max"),
        ]
        if bounds == [0, 6]:
            return "relu6", follower
    return "none", None


def _conv_transpose(site: Site) -> NodeProto:
    node, facts, given = site.node, site.graph.facts, graphs.attributes_of(site.node)
    activation, follower = _activation(site)
    output = (follower or node).output[0]
    if site.deconv == "never":
        raise Keep('deconv is "never"')
    if site.deconv != "always":
        neighbours = [
            facts.producers[name] for name in node.input if name in facts.producers
        ] + facts.consumers[output]
        if any(other.op_type in ("QuantizeLinear", "DequantizeLinear") for other in neighbours):
            raise Keep("it is beside Q/DQ nodes, which the runtimes fuse with it")
        weight, groups = facts.shapes.get(node.input[1], ()), given.get("group", 1)
        depthwise = groups > 1 and weight[:2] == (groups, 1)
        if not is_refused(given) and not depthwise:
            raise Keep("the runtimes fuse and quantise their own dense layers")
    if "output_shape" in given:
        rank = len(given.get("kernel_shape") or facts.shapes.get(node.input[1], ())[2:]) or len(
            given["output_shape"]
        )
        given["output_shape"], given["pads"] = given["output_shape"][-rank:], []
    site.absorbed = follower
    inputs = list(filter(None, node.input))
    return site.plugin(
        "Deconv", inputs, [output], activation=activation, allow_tf32=int(site.allow_tf32), **given
    )


_REWRITES: dict[tuple[str, str], Callable[[Site], NodeProto | None]] = {
    ("mmcv", "MMCVCARAFE"): _carafe,
    ("mmcv", "MMCVCARAFENaive"): _carafe,
    ("mmcv", "MMCVCornerPool"): _corner_pool,
    ("", "MaxRoiPool"): _roi_pool,
    ("", "MaxPool"): _max_pool,
    ("", "MaxUnpool"): _max_unpool,
    ("", "ConvTranspose"): _conv_transpose,
}


def _rewrite_for(node: NodeProto) -> Callable[[Site], NodeProto | None] | None:
    return _REWRITES.get(("" if node.domain == "ai.onnx" else node.domain, node.op_type))


def is_candidate(node: NodeProto) -> bool:
    return _rewrite_for(node) is not None and (node.op_type != "MaxPool" or len(node.output) > 1)


def is_refused(attributes: dict[str, Any]) -> bool:
    """Whether ONNX Runtime refuses a ConvTranspose, although ONNX and PyTorch allow it."""
    extra = attributes.get("output_padding", [])
    return any(map(int.__ge__, extra, attributes.get("strides", [1] * len(extra))))


def _replacement(site: Site, report: Report) -> NodeProto | None:
    node = site.node
    rewrite = _rewrite_for(node)
    if rewrite is None:
        return None
    written = len(site.graph.nodes)
    try:
        replacement = rewrite(site)
        if (
            replacement
            and site.graph.facts.types.get(node.input[0], TensorProto.FLOAT) not in _FEATURE_TYPES
        ):
            raise Keep("its type is not float32, float16 or bfloat16")
    except (Keep, PluginError, KeyError) as reason:
        report.kept.append(
            f"{graphs.label(node)}: {'it has a missing or bad attribute, ' * isinstance(reason, KeyError)}{reason}"
        )
        del site.graph.nodes[written:]
        return None
    if replacement:
        report.replaced.append(f"{graphs.label(node)} by {replacement.op_type}")
    return replacement


def to_plugins(
    model: ModelProto,
    report: Report,
    deconv: str,
    allow_tf32: bool,
    wanted: Callable[[NodeProto], bool],
) -> None:
    """Rewrites the `wanted` nodes, in place."""
    facts = graphs.Facts(model)
    for graph in list(graphs.subgraphs(model.graph)):
        builder, absorbed = Builder(facts), set()
        local = {name for node in graph.node for name in node.output}
        for node in graph.node:
            site = Site(node, builder, deconv, allow_tf32, local)
            if wanted(node) and (replacement := _replacement(site, report)):
                builder.nodes.append(replacement)
                absorbed |= set(site.absorbed.output if site.absorbed else ())
            elif absorbed.isdisjoint(node.output):
                builder.nodes.append(node)
        graphs.set_nodes(graph, builder.nodes)
    graphs.update_imports(model)
    # An absorbed Clip leaves its bounds behind, and ONNX Runtime warns of unused weights.
    after = graphs.Facts(model)
    for graph in graphs.subgraphs(model.graph):
        listed = {info.name for info in graph.input}
        for at in reversed(range(len(graph.initializer))):
            name = graph.initializer[at].name
            if facts.is_used(name) and not after.is_used(name) and name not in listed:
                del graph.initializer[at]
