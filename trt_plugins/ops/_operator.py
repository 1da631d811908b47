"""Turns an entry of the native op table into a PyTorch operator.

The schema, the fake kernel and both exporters' symbolic functions all follow from that entry. An op's
own module adds only its Python signature and its gradient.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from trt_plugins import native
from trt_plugins.errors import PluginError
from trt_plugins.ops import _eager, _layouts, _symbolic

_LIBRARY = torch.library.Library(native.DOMAIN, "DEF")
_ATTRIBUTE_TYPES = {
    "int": "int",
    "ints": "int[]",
    "float": "float",
    "floats": "float[]",
    "string": "str",
}
_INPUT_TYPES = {"required": "Tensor", "optional": "Tensor?", "variadic": "Tensor[]"}
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


#: From the name of each PyTorch operator to the name of its op.
OP_NAMES: dict[str, str] = {}


class Saved:
    """What a gradient function gets of the forward call."""

    def __init__(
        self, tensors: Sequence[Tensor], wanted: Sequence[bool], attributes: dict[str, Any]
    ) -> None:
        self.inputs, self.outputs = tensors[: len(wanted)], tensors[len(wanted) :]
        self.wanted, self.attributes = wanted, attributes


Gradient = Callable[[Saved, Tensor], Sequence[Tensor | None]]
# From a call's attributes to the position of the output that its gradient needs, if any.
KeptOutput = Callable[[dict[str, Any]], int | None]


class Operator:
    """Call it with the op's inputs, then its attributes by name.

    `fixed` attributes are not part of the PyTorch schema. With `autocast`, features are cast to
    autocast's type. Keep an output only where `gradient` needs it: the caller can then no longer
    change that output in place.
    """

    def __init__(
        self,
        op: str,
        gradient: Gradient | None = None,
        *,
        name: str | None = None,
        fixed: dict[str, Any] | None = None,
        outputs: int = 1,
        autocast: bool = False,
        keep_output: KeptOutput = lambda attributes: None,
        standard_node: _symbolic.StandardNode | None = None,
    ) -> None:
        self.op = native.op_table()[op].at_version(1)
        self.name = (
            name or re.sub("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", op).lower()
        )
        self._fixed, self._fixed_items = fixed or {}, tuple((fixed or {}).items())
        self._gradient, self._autocast, self._keep_output = gradient, autocast, keep_output
        self._defaults = {
            spec.name: spec.default for spec in self.op.attributes if spec.name not in self._fixed
        }
        self._ports, self._last = len(self.op.inputs), self.op.inputs[-1].presence

        maps = [at for at, port in enumerate(self.op.inputs) if port.follows_layout]
        #: The input that `torch.preserve_format` follows. None if the op is always row-major.
        self._first_map = maps[0] if maps and self.op.takes_channels_last else None

        self._channels_last = False
        self._register(outputs, standard_node)
        if self._first_map is not None:
            # A second operator, so that each has one set of strides for the compiler to rely on.
            twin = self._channels_last_twin = copy.copy(self)
            twin.name, twin._channels_last = f"{self.name}_channels_last", True
            twin._register(outputs, standard_node)

    def _register(self, outputs: int, standard_node: _symbolic.StandardNode | None) -> None:
        free = [spec for spec in self.op.attributes if spec.name in self._defaults]
        parameters = [f"{_INPUT_TYPES[port.presence]} {port.name}" for port in self.op.inputs]
        parameters += [f"{_ATTRIBUTE_TYPES[spec.kind]} {spec.name}" for spec in free]
        returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
        _LIBRARY.define(
            f"{self.name}({', '.join(parameters)}) -> {returns}",
            tags=(torch.Tag.pt2_compliant_tag,),
        )
        self.overload = getattr(getattr(torch.ops, native.DOMAIN), self.name).default
        OP_NAMES[self.name] = self.op.name
        _LIBRARY.impl(self.name, self._compute, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        torch.library.register_autograd(
            self.overload, self._backward, setup_context=self._save, lib=_LIBRARY
        )
        if self.op.deployed:
            _symbolic.register(self.name, self.op, self._split, standard_node)

    def __call__(
        self,
        *inputs: Tensor | None,
        memory_format: torch.memory_format = _layouts.ROW_MAJOR,
        **attributes: Any,
    ) -> Any:
        tensors = [x for x in inputs if x is not None]
        is_channels_last = self._first_map is not None and _layouts.wants_channels_last(
            memory_format, tensors[self._first_map]
        )
        operator = self._channels_last_twin if is_channels_last else self
        if self._autocast and torch._C._is_any_autocast_enabled():
            tensors = self._cast(tensors)
        if not torch.compiler.is_compiling():
            if is_transformed():
                return _Transformable.apply(operator, {**self._defaults, **attributes}, *tensors)
            if _is_plain_eager(tensors):
                return operator._run((*attributes.items(), *self._fixed_items), tensors)
        elif is_channels_last and torch.compiler.is_dynamo_compiling():
            # In the traced graph, a copy fuses with whatever computes the input.
            tensors = _eager.arranged(self.op, tensors)
        return operator.dispatch(tensors, attributes)

    def _run(self, attributes: _eager.AttributeItems, tensors: Sequence[Tensor]) -> Any:
        if self._channels_last:
            return _unwrap(_eager.run(self.op.name, attributes, tensors, channels_last=True))
        return _unwrap(_eager.run(self.op.name, attributes, tensors))

    def dispatch(self, tensors: Sequence[Tensor], attributes: dict[str, Any]) -> Any:
        """Calls the operator through PyTorch's dispatcher, where autograd and tracers see it."""
        head, rest = tensors[: self._ports - 1], tensors[self._ports - 1 :]
        last = list(rest) if self._last == "variadic" else rest[0] if rest else None
        return self.overload(*head, last, *{**self._defaults, **attributes}.values())

    def _cast(self, tensors: list[Tensor]) -> list[Tensor]:
        first = tensors[self._first_map or 0]
        device = first.device.type
        if not torch.is_autocast_enabled(device) or first.dtype == torch.float64:
            return tensors
        dtype = torch.get_autocast_dtype(device)
        return [
            x.to(dtype) if self.op.input(at).role == "features" and x.is_floating_point() else x
            for at, x in enumerate(tensors)
        ]

    def _flatten(self, arguments: Sequence[Any]) -> list[Any]:
        *head, last = arguments[: self._ports]
        return (
            [*head, *last] if self._last == "variadic" else head if last is None else [*head, last]
        )

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """From the schema's arguments to the node's inputs and attributes."""
        values = (
            tuple(value) if isinstance(value, list) else value for value in arguments[self._ports :]
        )
        return self._flatten(arguments), dict(
            zip(self._defaults, values, strict=True), **self._fixed
        )

    def _compute(self, *arguments: Any) -> Any:
        inputs, attributes = self._split(arguments)
        return self._run(tuple(attributes.items()), inputs)

    def _fake(self, *arguments: Any) -> Any:
        inputs, attributes = self._split(arguments)
        _eager.check_devices(self.op.name, [x.device for x in inputs])
        types = [_eager.tensor_type(x.dtype, x.shape) for x in inputs]
        outputs = native.Node(self.op.name, attributes).infer(types, torch.sym_min, torch.sym_max)
        results = [
            inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in outputs
        ]
        if self._channels_last:
            results = [
                y.new_empty_strided(y.shape, _layouts.channels_last_strides(y.shape))
                for y in results
            ]
        return _unwrap(results)

    def save(
        self, ctx: Any, tensors: Sequence[Tensor], attributes: dict[str, Any], output: Any
    ) -> None:
        ctx.attributes = {name: attributes[name] for name in self._defaults}
        ctx.wanted = [x.requires_grad for x in tensors]
        outputs = output if isinstance(output, tuple) else (output,)
        kept = self._keep_output(attributes)
        ctx.save_for_backward(*tensors, *([] if kept is None else [outputs[kept]]))

    def gradients(self, ctx: Any, grad: Tensor) -> list[Tensor | None]:
        """One for each input tensor."""
        if self._gradient is None:
            refuse_second_derivative(self.op.name)
        grads = list(self._gradient(Saved(ctx.saved_tensors, ctx.wanted, ctx.attributes), grad))
        return grads + [None] * (len(ctx.wanted) - len(grads))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self.save(ctx, *self._split(inputs), output)

    def _backward(self, ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        grads = self.gradients(ctx, grad)
        grads += [None] * (self._ports - len(grads))
        head, rest = grads[: self._ports - 1], grads[self._ports - 1 :]
        if self._last != "variadic":
            return *head, rest[0], *[None] * len(self._defaults)
        # Beside a list of tensors, PyTorch takes an empty list of numbers for another one.
        return *head, rest, *([] if value == () else None for value in ctx.attributes.values())


class _Transformable(torch.autograd.Function):
    """An operator under `torch.func` or forward mode.

    The gradient that `torch.library` registers is refused by the first, and skipped by the second,
    which would then give zeros.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Operator, attributes: dict[str, Any], *tensors: Tensor) -> Any:
        return operator.dispatch(tensors, attributes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator, attributes, *tensors = inputs
        ctx.operator.save(ctx, tensors, attributes, output)
        ctx.wanted = ctx.needs_input_grad[2:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.operator.gradients(ctx, grads[0])

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise PluginError(f"{ctx.operator.op.name}: forward-mode derivatives are not implemented")


def refuse_second_derivative(op: str) -> NoReturn:
    raise PluginError(f"{op}: second derivatives are not implemented")


def is_transformed() -> bool:
    """Whether a `torch.func` transform, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _unwrap(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_plain_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing listens to the dispatcher, which costs more than a small kernel takes."""
    recording = torch.is_grad_enabled()
    for x in tensors:
        if type(x) not in _PLAIN_TENSORS or (recording and x.requires_grad):
            return False
        # These do not hold their values in memory as they are.
        if x.is_meta or x.is_neg():
            return False
    return not (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
    )
