"""Questions about `onnx_ir` nodes and values, and the few edits that every pass needs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.errors import PluginError

TYPE_NAMES = {ir.DataType(code): name for name, code in native.TYPE_CODES.items()}
# What exporters call an axis of which they know nothing.
_NAMES_OF_NO_SIZE = (None, "", "?", "-1", "None")

#: mmdeploy writes some of mmcv's operators in a domain of its own.
MMCV_DOMAINS = ("mmcv", "mmdeploy")

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
#: The types in which the runtimes have our ops.
FEATURE_TYPES = (ir.DataType.FLOAT, *HALF_TYPES)

#: Standard operators that keep the elements in their order.
RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
#: Those that hold subgraphs.
CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")
#: Those that draw random numbers on every run.
RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def is_ours(node: ir.Node) -> bool:
    return node.domain == native.DOMAIN


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def label(node: ir.Node) -> str:
    """How reports and errors name a node."""
    name = node.name or next((value.name for value in node.outputs if value.name), "")
    return f"{node.op_type} '{name}'"


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def every_graph(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the bodies of the local functions, and all their subgraphs."""
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of the main graph, of the local functions, and of all their subgraphs."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def graph_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must give. Old files list their weights as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Without the optional inputs that are left out."""
    return [value for value in node.inputs if value is not None]


def name_of(value: ir.Value) -> str:
    return value.name or ""


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The attributes as Python values, with lists for the repeated kinds."""
    values = {name: attribute.value for name, attribute in node.attributes.items()}
    return {
        name: list(value) if isinstance(value, tuple) else value for name, value in values.items()
    }


def sizes_of(value: ir.Value) -> tuple[int | None, ...]:
    """None for each dynamic axis. An unknown rank gives (), as a scalar does."""
    return tuple(
        size if isinstance(size, int) and size >= 0 else None for size in value.shape or ()
    )


def check_shape(value: ir.Value, given: Sequence[int]) -> None:
    """Raises a PluginError unless `given` has the input's rank and fixed sizes."""
    sizes = sizes_of(value)
    fits = len(given) == len(sizes) and all(
        fixed in (None, size) for fixed, size in zip(sizes, given, strict=True)
    )
    if value.shape is not None and not fits:
        raise PluginError(
            f"input '{value.name}' has the shape {list(given)}, expected {value.shape}"
        )


def tensor_type(value: ir.Value) -> native.TensorType | None:
    """None unless the rank is known and the library has the element type."""
    if value.shape is None or value.dtype not in TYPE_NAMES:
        return None
    return native.TensorType(TYPE_NAMES[value.dtype], sizes_of(value))


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def only_user(value: ir.Value, ignoring: str = "") -> ir.Node | None:
    """The one node that reads the value, once and in the same graph, if the value is no output.

    Nodes of the standard operator `ignoring` do not count.
    """
    users = [node for node, _ in value.uses() if not is_standard(node, ignoring)]
    is_private = len(users) == 1 and not value.is_graph_output()
    return users[0] if is_private and users[0].graph is value.graph else None


def have_same_sizes(first: ir.Value, second: ir.Value, axes: slice = slice(None)) -> bool:
    """Whether the file says that these axes are equal, by number or by name."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return False
    return all(
        a == b and (a >= 0 if isinstance(a, int) else a.value not in _NAMES_OF_NO_SIZE)
        for a, b in zip(first.shape[axes], second.shape[axes], strict=True)
    )


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's tensor, if no run can change it. An initializer that is also an input can be."""
    if value is None or value.is_graph_input():
        return None
    producer = value.producer()
    if producer is not None and "value_strings" in producer.attributes:
        return None
    return ir.convenience.get_const_tensor(value)


def constant(value: ir.Value | None) -> np.ndarray | None:
    """As `constant_tensor`, but this reads the data."""
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_same_padded(attributes: Mapping[str, Any]) -> bool:
    """Whether `auto_pad` is SAME_UPPER or SAME_LOWER."""
    return str(attributes.get("auto_pad")).startswith("SAME")


def top_k_count(node: ir.Node) -> int:
    """How many values a TopK takes, or 0 if that is known only when it runs."""
    count = constant(node.inputs[1]) if len(node.inputs) > 1 else attributes_of(node).get("k")
    return int(np.max(0 if count is None else count, initial=0))


def plugin_attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes of one of our nodes, checked by the library, with defaults filled in.

    Those that later versions added are left out while they hold their defaults.
    """
    given = attributes_of(node)
    native.Node(node.op_type, given)
    return {
        spec.name: given.get(spec.name, spec.default)
        for spec in native.op_table()[node.op_type].attributes
        if spec.since == 1 or given.get(spec.name, spec.default) != spec.default
    }


def plugin_node(
    op: str, inputs: Sequence[ir.Value], outputs: int = 1, name: str = "", **attributes: Any
) -> ir.Node:
    """One of our nodes, in no graph yet. Raises a PluginError for attributes that `op` refuses."""
    written = {key: value for key, value in attributes.items() if value not in ((), [])}
    identity = native.Node(op, written).identity(len(inputs))
    return ir.node(
        op,
        inputs,
        written | identity,
        domain=native.DOMAIN,
        num_outputs=outputs,
        name=name,
    )


def update_attributes(node: ir.Node, **changes: Any) -> None:
    """Sets attributes of one of our nodes, and the lowest version that can then run it."""
    defaults = {spec.name: spec.default for spec in native.op_table()[node.op_type].attributes}
    given = {name: value for name, value in attributes_of(node).items() if name in defaults}
    given |= changes
    written = {
        name: value
        for name, value in given.items()
        if name not in changes or value != defaults[name]
    }
    written |= native.Node(node.op_type, written).identity(len(inputs_of(node)))
    node.attributes.clear()
    for attribute in ir.convenience.convert_attributes(written):
        node.attributes.add(attribute)


def constant_node(array: np.ndarray) -> ir.Node:
    """A Constant, in no graph yet."""
    tensor = ir.tensor(array)
    result = ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape))
    return ir.node("Constant", [], {"value": tensor}, outputs=[result])


def typed_value(name: str, tensor: native.TensorType) -> ir.Value:
    element_type = ir.DataType(native.TYPE_CODES[tensor.dtype])
    return ir.Value(name=name, type=ir.TensorType(element_type), shape=ir.Shape(tensor.shape))


def single_node_model(node: ir.Node, inputs: Mapping[str, native.TensorType]) -> ir.Model:
    """A model of a copy of one of our nodes. `inputs` has the type of each input, by name."""
    given = {name: typed_value(name, tensor) for name, tensor in inputs.items()}
    names = [name_of(value) for value in inputs_of(node)]
    results = native.Node(node.op_type, attributes_of(node)).infer([inputs[name] for name in names])
    copy = ir.Node(
        node.domain,
        node.op_type,
        [given[name] for name in names],
        node.attributes.values(),
        outputs=list(map(typed_value, map(name_of, node.outputs), results)),
        name=node.name,
    )
    graph = ir.Graph(
        list(given.values()),
        copy.outputs,
        nodes=[copy],
        name=node.op_type,
        opset_imports={"": 18, native.DOMAIN: 1},
    )
    return ir.Model(graph, ir_version=9)


def replace(
    old_nodes: Sequence[ir.Node],
    new_nodes: Sequence[ir.Node],
    results: Mapping[ir.Value, ir.Value],
) -> None:
    """Puts `new_nodes` where the first of `old_nodes` was. Call `tidy` when the pass is over.

    Args:
        old_nodes: Nodes of one graph. What only they needed is removed with them.
        new_nodes: Nodes in no graph, in running order.
        results: For each old value that is still needed, the output of a new node that takes over
            its uses, name, type and notes.
    """
    first, graph = old_nodes[0], old_nodes[0].graph
    assert graph is not None
    for old, new in results.items():
        new.name, new.doc_string = old.name, old.doc_string
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        new.meta.update(old.meta)
        if maker := new.producer():
            maker.doc_string = first.doc_string
            maker.metadata_props.update(first.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    operands = {value for node in old_nodes for value in inputs_of(node)}
    graph.insert_before(first, new_nodes)
    graph.remove(old_nodes, safe=True)
    for value in operands:
        drop_if_unused(value)


def bypass(node: ir.Node, source: ir.Value) -> None:
    """Removes a node. Its input `source`, which is no graph's output, takes its result's place."""
    result = node.outputs[0]
    source.name = result.name
    if result.is_graph_output():
        source.shape, source.doc_string = result.shape, result.doc_string
        source.metadata_props.update(result.metadata_props)
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    operands = inputs_of(node)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    for value in operands:
        if value is not source:
            drop_if_unused(value)


def drop_if_unused(value: ir.Value) -> None:
    """Removes a value that nothing reads, and the standard nodes and weights that only it needed."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        graph, maker = value.graph, value.producer()
        if graph is None or is_used(value) or value.is_graph_input():
            continue
        if maker is None:
            del graph.initializers[name_of(value)]
        elif _is_plain(maker) and not any(map(is_used, maker.outputs)):
            waiting += inputs_of(maker)
            graph.remove(maker, safe=True)


def _is_plain(node: ir.Node) -> bool:
    return node.domain == "" and not is_standard(node, *CONTROL_FLOW)


def tidy(model: ir.Model) -> None:
    """Gives each value and node a name of its own, and lists the domains that are now in use.

    Passes work on objects, so names matter only here. The model's inputs and outputs keep theirs.
    """
    interface = [*model.graph.inputs, *model.graph.outputs]
    inner = [
        value
        for graph in model.graphs()
        for value in itertools.chain(
            graph.inputs, graph.initializers.values(), *(node.outputs for node in graph)
        )
    ]
    _rename_repeats(list(dict.fromkeys(interface + inner)))
    for graph in model.graphs():
        _rename_repeats(list(graph))
    used = {node.domain for node in every_node(model)}
    for domain in {native.DOMAIN, *MMCV_DOMAINS} - used:
        model.opset_imports.pop(domain, None)
    if native.DOMAIN in used:
        model.opset_imports.setdefault(native.DOMAIN, 1)


def _rename_repeats(named: Sequence[ir.Value | ir.Node]) -> None:
    """The first of each name keeps it. An empty name, which marks an unused output, stays."""
    taken, seen, numbers = {item.name for item in named}, set(), itertools.count(1)
    for item in named:
        if item.name and item.name in seen:
            candidates = (f"{item.name}_{number}" for number in numbers)
            item.name = next(name for name in candidates if name not in taken)
            taken.add(item.name)
        seen.add(item.name)
