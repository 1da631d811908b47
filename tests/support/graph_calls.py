"""PyTorch graphs that call each op, with random attributes and in both layouts."""

import functools
import itertools

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support import cases
from trt_plugins import native, ops
from trt_plugins.exporting import torch_trt

NAMES = [*cases.TABLE, "nms", "top_scores"]
_LAYOUTS = torch.contiguous_format, torch.channels_last


def traced(function, inputs):
    return make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*inputs)


def _calls(name):
    normal = cases.Draw(0).normal
    if name == "nms":
        corners = normal(2, 20, 2).float()
        boxes, scores = torch.cat([corners, corners + 2], -1), normal(2, 20).float()
        yield functools.partial(ops.nms, max_count=9, method="gaussian"), [boxes, scores]
        yield functools.partial(ops.nms, max_count=9), [boxes, scores, (scores > 0).long()]
    elif name == "top_scores":
        yield functools.partial(ops.top_scores, count=5), [normal(2, 20).float()]
    else:
        for seed, layout in itertools.product(range(3), _LAYOUTS):
            case = cases.make(name, seed)
            yield functools.partial(case.ours, memory_format=layout), case.inputs()


@functools.cache
def examples(name):
    """Each is a function, its inputs, and its graph."""
    return [(function, inputs, traced(function, inputs)) for function, inputs in _calls(name)]


def nodes_in(graph):
    return [
        node
        for node in graph.graph.nodes
        if getattr(node.target, "namespace", None) == native.DOMAIN
    ]


def our_nodes(name):
    return [node for _, _, graph in examples(name) for node in nodes_in(graph)]


def call_of(node):
    return torch_trt.plugin_call(node.target, node.args, node.kwargs)
