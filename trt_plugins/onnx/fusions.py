"""Lets our nodes do the work of the standard nodes that follow them.

A rule absorbs a node only where the result is the same for every input that the file allows.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs, inference
from trt_plugins.onnx.report import Report

#: The range of `output_scale`. Its upper end is that of `negative_slope` too.
SMALLEST_FACTOR, LARGEST_FACTOR = 1e-9, 1e9
_DEFAULT_SLOPE, _DEFAULT_EPSILON = 0.01, 1e-5


def _slope_of(node: ir.Node) -> float | None:
    """That of a LeakyRelu, if our nodes can take it."""
    if not graphs.is_standard(node, "LeakyRelu"):
        return None
    slope = float(graphs.attributes_of(node).get("alpha", _DEFAULT_SLOPE))
    return slope if 0 <= slope <= LARGEST_FACTOR else None


def _keeps_top_left(node: ir.Node, value: ir.Value) -> bool:
    """Whether the node is a Slice of `value` that drops only the ends of axes."""
    if not graphs.is_standard(node, "Slice") or node.inputs[0] is not value:
        return False
    if len(node.inputs) == 1:
        return not any(graphs.attributes_of(node)["starts"])
    starts, steps = node.inputs[1], (*node.inputs, None, None)[4]
    first, step = graphs.constant(starts), np.ones(1) if steps is None else graphs.constant(steps)
    return first is not None and step is not None and not first.any() and bool((step == 1).all())


def _carafe(node: ir.Node) -> list[ir.Node]:
    """A feature pyramid's step: crop to the finer level, and add that."""
    given, operands = graphs.plugin_attributes(node), graphs.inputs_of(node)
    if len(operands) > 2 or given.get("channels_last"):
        return []
    value, crops = node.outputs[0], []
    while (user := graphs.only_user(value)) and _keeps_top_left(user, value):
        crops.append(user)
        value = user.outputs[0]
    if user is None or not graphs.is_standard(user, "Add"):
        return []
    (residual,) = (other for other in graphs.inputs_of(user) if other is not value)
    is_whole = graphs.have_same_sizes(node.outputs[0], value, axes=slice(2))
    if not (is_whole and graphs.have_same_sizes(value, residual)):
        return []
    fused = graphs.plugin_node("Carafe", [*operands, residual], name=node.name or "", **given)
    # It takes the Add's place, where the residual is ready.
    graphs.replace([user, *crops, node], [fused], {user.outputs[0]: fused.outputs[0]})
    return [*crops, user]


def _factor_of(node: ir.Node, value: ir.Value) -> float | None:
    """The positive number by which a Mul or Div scales `value`."""
    if not graphs.is_standard(node, "Mul", "Div"):
        return None
    other = node.inputs[0 if node.op_type == "Mul" and node.inputs[1] is value else 1]
    tensor = graphs.constant_tensor(other)
    if tensor is None or tensor.size != 1 or len(tensor.shape) > len(value.shape or ()):
        return None
    number = float(tensor.numpy().item())
    if not 0 < number < np.inf:
        return None
    return number if node.op_type == "Mul" else 1 / number


def _correlation(node: ir.Node) -> list[ir.Node]:
    """Positive factors and LeakyRelu, in any order and across reshapes.

    Steps in float32 after a half-precision node count only if their result is rounded again.
    """
    given, value = graphs.attributes_of(node), node.outputs[0]
    own_type = current_type = value.dtype
    scale, slope = given.get("output_scale", 1.0), given.get("negative_slope", 1.0)
    steps: list[ir.Node] = []
    taken, settings = [], {}
    while user := graphs.only_user(value, ignoring="Shape"):
        target = graphs.attributes_of(user).get("to")
        if (factor := _factor_of(user, value)) is not None:
            scale *= factor
        elif (next_slope := _slope_of(user)) is not None:
            slope *= next_slope
        elif (
            graphs.is_standard(user, "Cast")
            and own_type
            and target in (own_type, ir.DataType.FLOAT)
        ):
            current_type = ir.DataType(target)
        elif not graphs.is_standard(user, *graphs.RESHAPING):
            break
        steps.append(user)
        value = user.outputs[0]
        is_in_range = SMALLEST_FACTOR <= scale <= LARGEST_FACTOR and slope <= LARGEST_FACTOR
        if current_type == own_type and is_in_range:
            taken, settings = list(steps), {"output_scale": scale, "negative_slope": slope}
    if not taken:
        return []
    # Reshapes that end where they began would only stand between channels-last layers.
    if not graphs.have_same_sizes(node.outputs[0], taken[-1].outputs[0]) or any(
        len(step.outputs[0].uses()) > 1 for step in taken[:-1]
    ):
        for step in taken:
            step.outputs[0].type = node.outputs[0].type
        taken = [step for step in taken if not graphs.is_standard(step, *graphs.RESHAPING)]
    for step in taken:
        (source,) = (x for x in graphs.inputs_of(step) if x.producer() in [node, *steps])
        graphs.bypass(step, source)
    if taken:
        graphs.update_attributes(node, **settings)
    return taken


def activation_after(node: ir.Node) -> tuple[str, list[ir.Node]]:
    """The ReLU or ReLU6 that is the only use of the node's result, if there is one."""
    follower = graphs.only_user(node.outputs[0])
    if follower is None or follower.inputs[0] is not node.outputs[0]:
        return "none", []
    if graphs.is_standard(follower, "Relu"):
        return "relu", [follower]
    if graphs.is_standard(follower, "Clip"):
        given = graphs.attributes_of(follower)
        arrays = map(graphs.constant, follower.inputs[1:])
        bounds = [None if array is None else array.ravel().tolist() for array in arrays]
        if (bounds or [[given.get("min")], [given.get("max")]]) == [[0], [6]]:
            return "relu6", [follower]
    return "none", []


def _fold_norm(node: ir.Node) -> list[ir.Node]:
    """Moves a BatchNormalization into a deconvolution's weight and bias."""
    given, norm = graphs.plugin_attributes(node), graphs.only_user(node.outputs[0])
    if norm is None or not graphs.is_standard(norm, "BatchNormalization"):
        return []
    settings = graphs.attributes_of(norm)
    if given.get("channels_last") or len(norm.outputs) > 1 or settings.get("training_mode"):
        return []
    x, *parameters = graphs.inputs_of(node)
    found = [graphs.constant(value) for value in [*norm.inputs[1:], *parameters]]
    arrays = [array for array in found if array is not None]
    if len(arrays) < len(found):
        return []
    gain, shift, mean, variance, weight, *bias = (array.astype(np.float64) for array in arrays)
    groups, dtype = given["group"], arrays[4].dtype
    if any(array.shape != (groups * weight.shape[1],) for array in (gain, shift, mean, variance)):
        return []
    with np.errstate(all="ignore"):
        gain = gain / np.sqrt(variance + settings.get("epsilon", _DEFAULT_EPSILON))
        by_group = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        scaled = (by_group * gain.reshape(groups, 1, -1, 1)).reshape(weight.shape)
        folded = [scaled.astype(dtype), ((sum(bias) - mean) * gain + shift).astype(dtype)]
    if not all(np.isfinite(array).all() for array in folded):
        return []
    constants = [graphs.constant_node(array) for array in folded]
    operands = [x, *(constant.outputs[0] for constant in constants)]
    fused = graphs.plugin_node("Deconv", operands, name=node.name or "", **given)
    graphs.replace([node, norm], [*constants, fused], {norm.outputs[0]: fused.outputs[0]})
    return [norm, *_deconv(fused)]


def _deconv(node: ir.Node) -> list[ir.Node]:
    """BatchNormalization, LeakyRelu, then ReLU or ReLU6: the order in which the node applies them."""
    given, absorbed = graphs.attributes_of(node), []
    if given.get("activation", "none") != "none":
        return []
    if given.get("negative_slope", 1) == 1:
        if folded := _fold_norm(node):
            return folded
        user = graphs.only_user(node.outputs[0])
        if user and (slope := _slope_of(user)) is not None:
            graphs.bypass(user, node.outputs[0])
            graphs.update_attributes(node, negative_slope=slope)
            absorbed.append(user)
    activation, followers = activation_after(node)
    for follower in followers:
        graphs.bypass(follower, node.outputs[0])
        graphs.update_attributes(node, activation=activation)
    return absorbed + followers


#: Each rule changes the graph, and gives the nodes that it absorbed.
_RULES: dict[str, Callable[[ir.Node], list[ir.Node]]] = {
    "Carafe": _carafe,
    "Correlation": _correlation,
    "Deconv": _deconv,
}


def fuse(model: ir.Model, report: Report) -> None:
    """Applies every rule, in place, and adds a line to `report.fused` for each node that grew."""
    inference.infer_types(model)
    for node in list(filter(graphs.is_ours, model.graph.all_nodes())):
        label = graphs.label(node)
        if node.op_type in _RULES and (absorbed := _RULES[node.op_type](node)):
            report.fused.append(f"{label} with {', '.join(other.op_type for other in absorbed)}")
    graphs.tidy(model)
