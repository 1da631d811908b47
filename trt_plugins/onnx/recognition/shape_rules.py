"""How each operator's output sizes follow from its inputs', wherever the node can run."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import polynomials
from trt_plugins.onnx.recognition.cases import ALWAYS, choice, larger, smaller
from trt_plugins.onnx.recognition.indexing import count
from trt_plugins.onnx.recognition.operators import CASTS, REDUCTIONS, attribute, op_of
from trt_plugins.onnx.recognition.polynomials import Expr, Polynomial, atoms_of, quotient
from trt_plugins.onnx.recognition.refusals import Keep

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes

Shape = Sequence[Expr]
# A slice's bound from here on means the end of the axis.
_ENDLESS = 2**31 - 1
_LIKE_FIRST_INPUT = (
    *CASTS,
    *("Identity", "Dropout", "Abs", "Neg", "Not", "Sign", "Floor", "Ceil", "Round", "Clip"),
    *("Exp", "Log", "Sqrt", "Reciprocal", "Sin", "Cos", "Erf", "IsNaN", "IsInf", "CumSum", "Trilu"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish", "Softplus"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softmax", "LogSoftmax", "LRN"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization"),
    *("RMSNormalization", "LpNormalization", "QuantizeLinear", "DequantizeLinear"),
    *("ScatterND", "ScatterElements"),
)
_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
)


def not_understood(node: ir.Node) -> Keep:
    return Keep(f"{graphs.label(node)} is of a form that is not understood")


def _input(sizes: "Sizes", node: ir.Node, position: int = 0) -> Shape:
    return sizes.shape(graphs.inputs_of(node)[position])


def axis_of(node: ir.Node, rank: int, default: int = 0) -> int:
    axis = attribute(node, "axis", default)
    if not -rank <= axis < rank:
        raise not_understood(node)
    return axis % rank


def _never_stretched(size: Expr, other: Expr) -> bool:
    """Whether `size` is 1 only where `other` is too."""
    return all(
        case.is_zero(a - b) or case.proves(a - 2) or case.proves(-a)
        for case, (a, b) in ALWAYS.resolve(size, other)
    )


def _has_choices(size: Expr) -> bool:
    return any(atom.choices for atom in atoms_of(size))


def _broadcast_axis(sizes: "Sizes", a: Expr, b: Expr) -> Expr:
    if a == b or b == 1:
        return a
    if a == 1 or not isinstance(b, Polynomial):
        return b
    if not isinstance(a, Polynomial):
        return a
    for size, other in sorted([(a, b), (b, a)], key=lambda pair: _has_choices(pair[0])):
        if _never_stretched(size, other):
            return size
    return sizes.stretched(a, b)


def broadcast(sizes: "Sizes", *shapes: Shape) -> Shape:
    result: list[Expr] = []
    for shape in shapes:
        pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
        result = [_broadcast_axis(sizes, a, b) for a, b in pairs][::-1]
    return result


def _reshape(sizes: "Sizes", node: ir.Node) -> Shape:
    wanted = list(sizes.setting(node, "shape", 1) or [])
    if all(isinstance(size, int) and size > 0 for size in wanted):
        return wanted
    shape = _input(sizes, node)
    given = list(wanted)
    if not attribute(node, "allowzero"):
        for axis, (size, copied) in enumerate(zip(given, shape, strict=False)):
            wanted[axis] = choice(size - 1, size, copied) if size != -1 else size
    result = list(wanted)
    for axis, size in enumerate(given):
        # Even a size that is computed comes to -1 on a map that is too small, and is then inferred.
        if size == -1 or (-1 not in given and not ALWAYS.proves(size)):
            others = count([*wanted[:axis], *wanted[axis + 1 :]])
            if others == 0:
                raise not_understood(node)
            result[axis] = choice(size, wanted[axis], quotient(count(shape), others))
    return result


def _flatten(sizes: "Sizes", node: ir.Node) -> Shape:
    shape, axis = _input(sizes, node), attribute(node, "axis", 1)
    return count(shape[:axis]), count(shape[axis:])


def _squeeze(sizes: "Sizes", node: ir.Node) -> Shape:
    shape = _input(sizes, node)
    if axes := sizes.axes(node, 1, len(shape)):
        return [size for axis, size in enumerate(shape) if axis not in axes]
    if any(size != 1 and not ALWAYS.proves(size - 2) for size in shape):
        raise not_understood(node)
    return [size for size in shape if size != 1]


def _unsqueeze(sizes: "Sizes", node: ir.Node) -> Shape:
    shape = list(_input(sizes, node))
    rank = len(shape) + len(sizes.setting(node, "axes", 1) or [])
    for axis in sorted(sizes.axes(node, 1, rank) or []):
        shape.insert(axis, 1)
    return shape


def transposition(sizes: "Sizes", node: ir.Node) -> tuple[Shape, Sequence[int]]:
    """A view of the input and an order of its axes, which give the output's elements."""
    shape = _input(sizes, node)
    if node.op_type == "Transpose":
        order = attribute(node, "perm", range(len(shape))[::-1])
        if sorted(order) != list(range(len(shape))):
            raise not_understood(node)
        return shape, order
    if len(shape) != 4:
        raise not_understood(node)
    (batch, channels, height, width), block = shape, attribute(node, "blocksize")
    is_channel_first = attribute(node, "mode", "DCR") == "CRD"
    if node.op_type == "SpaceToDepth":
        view = batch, channels, quotient(height, block), block, quotient(width, block), block
        return view, (0, 1, 3, 5, 2, 4) if is_channel_first else (0, 3, 5, 1, 2, 4)
    fewer = quotient(channels, block * block)
    if is_channel_first:
        return (batch, fewer, block, block, height, width), (0, 1, 4, 2, 5, 3)
    return (batch, block, block, fewer, height, width), (0, 3, 4, 1, 5, 2)


def _transposed(sizes: "Sizes", node: ir.Node) -> Shape:
    view, order = transposition(sizes, node)
    moved = [view[axis] for axis in order]
    if node.op_type == "DepthToSpace":
        return *moved[:2], count(moved[2:4]), count(moved[4:])
    return moved if node.op_type == "Transpose" else (moved[0], count(moved[1:4]), *moved[4:])


class Span(NamedTuple):
    """What a Slice takes of one axis."""

    start: Expr
    step: int
    size: Expr


def _bound(given: Expr, size: Expr, least: Expr, most: Expr | None) -> Expr:
    if isinstance(given, int) and abs(given) >= _ENDLESS:
        return least if given < 0 else size if most is None else most
    from_start = given if most is None else smaller(given, most)
    return choice(given, from_start, larger(given + size, least))


def spans(sizes: "Sizes", node: ir.Node) -> dict[int, Span]:
    """By axis."""
    shape, found = _input(sizes, node), {}
    starts, ends = sizes.setting(node, "starts", 1) or [], sizes.setting(node, "ends", 2) or []
    axes = sizes.axes(node, 3, len(shape)) or range(len(starts))
    steps = sizes.setting(node, "steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) <= len(shape):
        raise not_understood(node)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if isinstance(step, int) and step > 0:
            first = _bound(start, size, 0, None)
            length = _bound(end, size, 0, size) - first
        elif isinstance(step, int) and step < 0 and not ALWAYS.proves(end - _ENDLESS):
            first = _bound(start, size, 0, size - 1)
            length = first - _bound(end, size, -1, size - 1)
        else:
            raise not_understood(node)
        taken = quotient(length + abs(step) - 1, abs(step))
        found[axis] = Span(first, step, size if taken == size else larger(taken, 0))
    return found


def _slice(sizes: "Sizes", node: ir.Node) -> Shape:
    taken = sizes.remember(("spans", node), lambda: spans(sizes, node))
    return [taken[at].size if at in taken else size for at, size in enumerate(_input(sizes, node))]


def paddings(sizes: "Sizes", node: ir.Node) -> dict[int, tuple[Expr, Expr]]:
    """What a Pad adds before and after each axis that it changes."""
    rank, pads = len(_input(sizes, node)), sizes.setting(node, "pads", 1) or []
    axes = sizes.axes(node, 3, rank) or range(rank)
    if len(pads) != 2 * len(axes):
        raise not_understood(node)
    pairs = zip(axes, pads, pads[len(axes) :], strict=False)
    return {axis: (before, after) for axis, before, after in pairs if before != 0 or after != 0}


def _pad(sizes: "Sizes", node: ir.Node) -> Shape:
    added = paddings(sizes, node)
    return [sum(added.get(axis, ()), size) for axis, size in enumerate(_input(sizes, node))]


def _simplest(equal_sizes: Sequence[Expr]) -> Expr:
    def complexity(size: Expr) -> tuple[bool, int, int]:
        return _has_choices(size), len(polynomials.symbols_of(size)), len(list(atoms_of(size)))

    return min(dict.fromkeys(equal_sizes), key=complexity)


def _concat(sizes: "Sizes", node: ir.Node) -> Shape:
    shapes = list(map(sizes.shape, graphs.inputs_of(node)))
    if len(set(map(len, shapes))) != 1:
        raise not_understood(node)
    joined = axis_of(node, len(shapes[0]))
    by_axis = enumerate(zip(*shapes, strict=True))
    return [sum(along) if axis == joined else _simplest(along) for axis, along in by_axis]


def _split(sizes: "Sizes", node: ir.Node) -> list[Shape]:
    shape, parts = _input(sizes, node), len(node.outputs)
    axis = axis_of(node, len(shape))
    share = quotient(shape[axis] + parts - 1, parts)
    even = [*[share] * (parts - 1), shape[axis] - share * (parts - 1)]
    return [(*shape[:axis], x, *shape[axis + 1 :]) for x in sizes.setting(node, "split", 1) or even]


def _gather(sizes: "Sizes", node: ir.Node) -> Shape:
    shape = _input(sizes, node)
    axis = axis_of(node, len(shape))
    return *shape[:axis], *_input(sizes, node, 1), *shape[axis + 1 :]


def _gather_nd(sizes: "Sizes", node: ir.Node) -> Shape:
    *leading, depth = _input(sizes, node, 1)
    if not isinstance(depth, int):
        raise not_understood(node)
    return *leading, *_input(sizes, node)[attribute(node, "batch_dims", 0) + depth :]


def _tile(sizes: "Sizes", node: ir.Node) -> Shape:
    repeats = sizes.setting(node, "repeats", 1) or []
    return [size * times for size, times in zip(_input(sizes, node), repeats, strict=False)]


def floor(expr: Expr) -> Expr:
    denominator = polynomials.denominator_of(expr)
    return quotient(polynomials.from_terms(polynomials.terms_of(expr * denominator)), denominator)


def _range(sizes: "Sizes", node: ir.Node) -> Shape:
    start, limit, step = (sizes.numbers(value)[0] for value in graphs.inputs_of(node))
    if isinstance(step, Polynomial) or not step or polynomials.denominator_of(step) > 1024:
        raise not_understood(node)
    return [larger(-floor((start - limit) * (Fraction(1) / step)), 0)]


def _resize(sizes: "Sizes", node: ir.Node) -> Shape:
    shape = list(_input(sizes, node))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise not_understood(node)
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    wanted = sizes.setting(node, "sizes", 3)
    if not wanted:
        scales = sizes.setting(node, "scales", min(len(node.inputs) - 1, 2)) or []
        if any(isinstance(x, Polynomial) or Fraction(x).denominator > 1024 for x in scales):
            raise not_understood(node)
        wanted = [floor(shape[axis] * Fraction(x)) for axis, x in zip(axes, scales, strict=False)]
    for axis, size in zip(axes, wanted, strict=False):
        shape[axis] = size
    return shape


class Window(NamedTuple):
    """One spatial axis of a convolution or a pooling."""

    taps: Any
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> Expr:
        return (self.taps - 1) * self.dilation + 1

    def position(self, output: Expr, tap: Expr) -> Expr:
        return output * self.stride + tap * self.dilation - self.before

    def output_size(self, size: Expr) -> Expr:
        return quotient(size + self.before + self.after - self.span, self.stride) + 1


def windows(sizes: "Sizes", node: ir.Node) -> list[Window]:
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "ceil_mode"):
        raise not_understood(node)
    taps = attribute(node, "kernel_shape") or _input(sizes, node, 1)[2:]
    rank = len(taps)
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads = attribute(node, "pads") or [0] * 2 * rank
    if rank + 2 != len(_input(sizes, node)) or "output_shape" in node.attributes:
        raise not_understood(node)
    return list(map(Window, taps, strides, dilations, pads[:rank], pads[rank:]))


def _alike_for_alike(sizes: "Sizes", node: ir.Node) -> Shape:
    """For a layer without a formula here. Twin branches of a network still get equal sizes."""
    batch, *others = _input(sizes, node)
    stated = graphs.sizes_of(node.outputs[0])
    if len(stated) != 1 + len(others) or stated[1] is None or attribute(node, "channels_last"):
        raise not_understood(node)
    weights = tuple(sizes.shape(value)[2:] for value in graphs.inputs_of(node)[1:2])
    layer = node.op_type, repr(sorted(graphs.attributes_of(node).items())), weights
    spatial = [
        sizes.unknown(layer, axis, size) if known is None or isinstance(size, Polynomial) else known
        for axis, (size, known) in enumerate(zip(others[1:], stated[2:], strict=True))
    ]
    return batch, stated[1], *spatial


def _windowed(sizes: "Sizes", node: ir.Node) -> Shape:
    batch, channels, *spatial = _input(sizes, node)
    if node.op_type == "Conv":
        channels = _input(sizes, node, 1)[0]
    if attribute(node, "auto_pad", "").startswith("SAME") and node.op_type == "Conv":
        strides = attribute(node, "strides") or [1] * len(spatial)
        return (
            batch,
            channels,
            *(quotient(x + s - 1, s) for x, s in zip(spatial, strides, strict=False)),
        )
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "ceil_mode"):
        return _alike_for_alike(sizes, node)
    return batch, channels, *map(Window.output_size, windows(sizes, node), spatial)


def _conv_transpose(sizes: "Sizes", node: ir.Node) -> Shape:
    batch, _, *spatial = _input(sizes, node)
    extras = attribute(node, "output_padding") or [0] * len(spatial)
    grown = [
        (size - 1) * window.stride + window.span + extra - window.before - window.after
        for size, window, extra in zip(spatial, windows(sizes, node), extras, strict=False)
    ]
    return batch, _input(sizes, node, 1)[1] * attribute(node, "group", 1), *grown


def reduced_axes(sizes: "Sizes", node: ir.Node) -> Sequence[int]:
    rank = len(_input(sizes, node))
    by_default = [] if attribute(node, "noop_with_empty_axes") else range(rank)
    return sorted(set(sizes.axes(node, 1, rank) or by_default))


def _reduction(sizes: "Sizes", node: ir.Node) -> Shape:
    axes, shape = reduced_axes(sizes, node), _input(sizes, node)
    if attribute(node, "keepdims", 1):
        return [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in axes]


def equation(sizes: "Sizes", node: ir.Node) -> tuple[list[str], str]:
    """A letter for each axis of each operand of a MatMul or an Einsum, and of its result."""
    ranks = [len(sizes.shape(value)) for value in graphs.inputs_of(node)]
    text = attribute(node, "equation", "...ik,...kj->...ij").replace(" ", "")
    given, arrow, result = text.partition("->")
    if not arrow:
        once = (x for x in sorted(given) if x.isalpha() and given.count(x) == 1)
        result = "..." * ("..." in given) + "".join(once)
    operands = given.split(",")
    spare = [rank - len(x.replace("...", "")) for rank, x in zip(ranks, operands, strict=False)]
    if len(operands) != len(ranks) or not all(0 <= number <= 10 for number in spare):
        raise not_understood(node)
    operands = [
        x.replace("...", "0123456789"[10 - n :]) for x, n in zip(operands, spare, strict=True)
    ]
    return operands, result.replace("...", "0123456789"[10 - max(spare) :])


def letter_sizes(sizes: "Sizes", node: ir.Node) -> dict[str, Expr]:
    found: dict[str, Expr] = {}
    for letters, value in zip(equation(sizes, node)[0], graphs.inputs_of(node), strict=True):
        for letter, size in zip(letters, sizes.shape(value), strict=False):
            found[letter] = _broadcast_axis(sizes, found.get(letter, 1), size)
    return found


def _contraction(sizes: "Sizes", node: ir.Node) -> Shape:
    return list(map(letter_sizes(sizes, node).__getitem__, equation(sizes, node)[1]))


def measured(sizes: "Sizes", node: ir.Node) -> Shape:
    """What a Shape node gives."""
    return _input(sizes, node)[attribute(node, "start", 0) : attribute(node, "end")]


def _of_plugin(sizes: "Sizes", node: ir.Node) -> Shape:
    if node.op_type in ("Deconv", "ConvND", "PoolND"):
        return _alike_for_alike(sizes, node)
    given, shape = graphs.plugin_attributes(node), _input(sizes, node)
    channels = (*graphs.sizes_of(node.outputs[0]), None, None)[1]
    if given.get("channels_last") or channels is None or len(shape) != 4:
        raise not_understood(node)
    if node.op_type == "Carafe" and len(graphs.inputs_of(node)) == 2:
        return *shape[:2], shape[2] * given["scale"], shape[3] * given["scale"]
    is_plain = not any(given.get(name) for name in ("kernel_shape", "strides", "pads"))
    if node.op_type in ("Correlation", "CorrLookup", "VolumeLookup", "CornerPool") and is_plain:
        return shape[0], channels, *shape[2:]
    raise not_understood(node)


_RULES: dict[str, Callable[["Sizes", ir.Node], Shape]] = {
    **dict.fromkeys(_LIKE_FIRST_INPUT, _input),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("Transpose", "DepthToSpace", "SpaceToDepth"), _transposed),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _windowed),
    **dict.fromkeys(("MatMul", "Einsum"), _contraction),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Pad": _pad,
    "Concat": _concat,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Tile": _tile,
    "Range": _range,
    "ConvTranspose": _conv_transpose,
}


def shapes_of(sizes: "Sizes", node: ir.Node) -> list[Shape]:
    """Of the leading outputs. Raises Keep, or gives none, where there is no rule."""
    op, operands = op_of(node), graphs.inputs_of(node)
    if op in _RULES:
        return [_RULES[op](sizes, node)]
    if op in _BROADCASTING:
        return [broadcast(sizes, *map(sizes.shape, operands))]
    match op:
        case "Split":
            return _split(sizes, node)
        case "Shape":
            return [[len(measured(sizes, node))]]
        case "If":
            # The older exporter writes one for each `squeeze` of an axis whose size it does not know.
            (condition,) = sizes.numbers(operands[0])
            branches = ["else_branch", "then_branch"]
            names = [branches[condition]] if isinstance(condition, int) else branches
            options = [list(map(sizes.shape, attribute(node, name).outputs)) for name in names]
            return list(options[0]) if options[0] == options[-1] else []
        case "Size":
            return [[]]
        case "ConstantOfShape":
            return [sizes.numbers(operands[0])]
        case "Expand":
            return [broadcast(sizes, sizes.numbers(operands[1]), _input(sizes, node))]
        case "EyeLike":
            return [_input(sizes, node)]
        case "GatherElements":
            return [_input(sizes, node, 1)]
        case "GridSample":
            return [[*_input(sizes, node)[:2], *_input(sizes, node, 1)[1:-1]]]
        case "GlobalAveragePool" | "GlobalMaxPool":
            return [[size if axis < 2 else 1 for axis, size in enumerate(_input(sizes, node))]]
        case "Gemm":
            rows = _input(sizes, node)[attribute(node, "transA", 0)]
            return [[rows, _input(sizes, node, 1)[1 - attribute(node, "transB", 0)]]]
    return [_of_plugin(sizes, node)] if graphs.is_ours(node) else []
