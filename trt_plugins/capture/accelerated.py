"""Makes one model run on our kernels from now on.

Each module that is a known block, or whose code can reach one, gets a `forward` of its own. Nothing
else in the model is touched, and nothing is done or undone around a call.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from trt_plugins import deconv_policy, lookup_policy
from trt_plugins.capture import discovery, functions, layers, session, stand_ins, two_steps
from trt_plugins.capture.discovery import Target
from trt_plugins.capture.reach import Reach, class_of
from trt_plugins.capture.session import Capture
from trt_plugins.ops._layouts import ROW_MAJOR, check_memory_format, preferring

Model = TypeVar("Model", bound=nn.Module)
_REPLICATE = "_replicate_for_data_parallel"


@dataclass
class _Route:
    """How one module's calls go. With no field set, straight to its own `forward`."""

    capture: Capture | None = None
    #: Set if the module is itself a known block.
    target: Target | None = None
    #: Whether its code reaches a known block by name.
    uses_stand_ins: bool = False
    #: The `deconv` policy, if its code reaches one of PyTorch's functions that we know.
    functions: str | None = None
    #: Set if the module is one of PyTorch's layers that makes just one such call.
    layer_call: Callable[..., layers.FunctionCall] | None = None
    #: Whether it is one of our own modules, which needs only to be given the memory format.
    is_ours: bool = False


class _Swap:
    """A module's `forward` while its model is accelerated."""

    def __init__(self, module: nn.Module, previous: Any, route: _Route | None = None) -> None:
        #: `previous` is the `forward` that the instance had of its own, if any.
        self.module, self.previous, self.route = module, previous, route or _Route()
        session.make_known(module)

    def __reduce__(self) -> tuple[Any, ...]:
        # A route holds functions and verdicts of this process. The model's `_Forward` finds it again.
        return _Swap, (self.module, self.previous)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Swap":
        return _Swap(*copy.deepcopy((self.module, self.previous), memo), self.route)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.previous or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """Exporters read these of a `forward`."""
        if name in ("__code__", "__name__", "__qualname__", "__globals__"):
            return getattr(self.__wrapped__, name)
        if name == "__self__":
            return self.module
        raise AttributeError(name)

    def install(self) -> None:
        vars(self.module).update({"forward": self, _REPLICATE: _Replicator(self.module)})

    def remove(self) -> None:
        state = vars(self.module)
        if state.get("forward") is self:
            del state["forward"]
        if self.previous is not None:
            state.setdefault("forward", self.previous)
        state.pop(_REPLICATE, None)
        if pending := two_steps.pending_on(self.module):
            two_steps.catch_up(self.module, pending)

    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run_in_scope(self, *args: Any, **kwargs: Any) -> Any:
        if self.route.uses_stand_ins:
            return stand_ins.run_within(self.route.capture, self._own_forward, *args, **kwargs)
        return self._own_forward(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, capture = self.route, self.route.capture
        if capture is None or _is_being_exported():
            return self._own_forward(*args, **kwargs)
        if route.is_ours:
            return preferring(capture.memory_format, self._own_forward, *args, **kwargs)
        if route.target is not None:
            ours = capture.choose(route.target, (self.module, *args), kwargs)
            if ours is not None:
                return ours()
        if route.functions is None:
            return self._run_in_scope(*args, **kwargs)
        mode = functions.Functions(capture, route.functions)
        if route.layer_call is not None:
            function, arguments = route.layer_call(self.module, *args, **kwargs)
            return mode.take(function, arguments, {})
        with mode:
            return self._run_in_scope(*args, **kwargs)


class _Forward(_Swap):
    """The model's own `forward`. Deleting it takes every swap away."""

    def __init__(
        self,
        module: nn.Module,
        deconv: str,
        previous: Any = None,
        memory_format: torch.memory_format = ROW_MAJOR,
        lookup: str = "auto",
    ) -> None:
        super().__init__(module, previous)
        self.deconv, self.memory_format, self.lookup = deconv, memory_format, lookup
        #: The modules with a swap. None until they are found, as after unpickling.
        self.swapped: list[nn.Module] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module, self.deconv, self.previous, self.memory_format, self.lookup)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        module, previous, swapped = copy.deepcopy((self.module, self.previous, self.swapped), memo)
        twin = _Forward(module, self.deconv, previous, self.memory_format, self.lookup)
        twin.route, twin.swapped = self.route, swapped
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.swapped is None and not _is_being_exported():
            torch.compiler.disable(self.install)()
        return super().__call__(*args, **kwargs)

    def install(self) -> None:
        routes = _routes(self.module, self.deconv, self.memory_format, self.lookup)
        self.route = routes.pop(self.module, _Route())
        for module, route in routes.items():
            _Swap(module, _own_forward_of(module), route).install()
        self.swapped = list(routes)
        super().install()

    def remove(self) -> None:
        for module in self.swapped or []:
            if isinstance(swap := vars(module).get("forward"), _Swap):
                swap.remove()
        super().remove()
        self.swapped = []

    def __del__(self) -> None:
        # When the whole model is collected its `forward` is still there, and a part may live on.
        if self.swapped is not None and "forward" not in vars(self.module):
            self.remove()


class _Replicator:
    """`DataParallel` copies a module's attributes, so each replica needs a swap bound to itself."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> nn.Module:
        swap = vars(self.module).get("forward")
        if isinstance(swap, _Forward) and swap.swapped is None:
            swap.install()
        replica = getattr(type(self.module), _REPLICATE)(self.module)
        if isinstance(swap, _Swap):
            _Swap(replica, swap.previous, swap.route).install()
        return replica


def _is_being_exported() -> bool:
    """`export` has a capture of its own."""
    if torch.compiler.is_dynamo_compiling():
        return False
    capture = stand_ins.current_capture()
    return capture is not None and capture.exporting


def _own_forward_of(module: nn.Module) -> Any:
    forward = vars(module).get("forward")
    return forward.previous if isinstance(forward, _Swap) else forward


def _reaches(model: nn.Module) -> dict[nn.Module, Reach]:
    """Of the model's modules, and of those that they hold in lists and closures."""
    reaches: dict[nn.Module, Reach] = {}
    waiting = list(model.modules())
    while waiting:
        module = waiting.pop()
        if module in reaches or isinstance(module, torch.jit.ScriptModule):
            continue
        reaches[module] = Reach(module, _own_forward_of(module))
        met = [value for value in reaches[module].values.values() if isinstance(value, nn.Module)]
        waiting += [inner for value in met if value not in reaches for inner in value.modules()]
    return reaches


def _calls_known_functions(module: nn.Module, reach: Reach, deconv: str) -> bool:
    if isinstance(module, nn.modules.conv._ConvTransposeNd):
        return not deconv_policy.why_kept(
            deconv, module.groups, _weight_shape(module), module.stride
        )
    if isinstance(module, nn.modules.pooling._MaxPoolNd):
        return module.return_indices
    names = functions.NAMES | (set() if deconv == "never" else functions.DECONVOLUTION_NAMES)
    return isinstance(module, nn.modules.pooling._MaxUnpoolNd) or bool(names & reach.names)


def _weight_shape(layer: nn.modules.conv._ConvNd) -> tuple[int, ...]:
    """From its settings, since reading a weight may compute it."""
    return layer.in_channels, layer.out_channels // layer.groups, *layer.kernel_size


def _is_block(module: nn.Module, target: Target) -> bool:
    """Whether a call of the module goes straight to the target's method."""
    return (
        (target.method, target.setup) == ("forward", None)
        and isinstance(module, target.subject)
        and discovery.without_stand_in(type(module).forward) is target.function.original
        and _own_forward_of(module) is None
    )


def _is_named(module: nn.Module, reach: Reach, target: Target) -> bool:
    """Whether the module's code may call the target other than by calling a module that has a swap."""
    if target.method is None:
        return id(target.subject) in reach.values
    if _is_block(module, target):
        return False
    for value in reach.values.values():
        has_swap = (
            value is not module and isinstance(value, nn.Module) and target.method == "forward"
        )
        if not has_swap and target.subject in class_of(value).__mro__:
            return True
    return False


def _routes(
    model: nn.Module, deconv: str, memory_format: torch.memory_format, lookup: str
) -> dict[nn.Module, _Route]:
    reaches = _reaches(model)
    met = [value for reach in reaches.values() for value in reach.values.values()]
    targets = discovery.find_targets(set(map(class_of, met)))
    capture, routes, named = (
        Capture(targets, exporting=False, memory_format=memory_format, lookup=lookup),
        {},
        set(),
    )
    for module, reach in reaches.items():
        reached = {target for target in targets if _is_named(module, reach, target)}
        route = _Route(
            capture,
            next((target for target in targets if _is_block(module, target)), None),
            bool(reached),
            deconv if _calls_known_functions(module, reach, deconv) else None,
            None if _own_forward_of(module) else layers.CALLS.get(type(module)),
            memory_format is not ROW_MAJOR and type(module).__module__.startswith("trt_plugins."),
        )
        is_known = isinstance(module, tuple(t.subject for t in targets if t.method))
        if is_known or route.uses_stand_ins or route.functions or route.is_ours:
            routes[module] = route
        named |= reached
    weakref.finalize(capture, stand_ins.release, stand_ins.hold(named))
    return routes


def accelerate(
    model: Model,
    *,
    deconv: str = "auto",
    memory_format: torch.memory_format = torch.contiguous_format,
    lookup: str = "auto",
) -> Model:
    """Makes an unedited model run the blocks that we know on our kernels, for inference and training.

    Each block is compared with ours on its first call, which can take a few seconds, and is kept with a
    warning if they differ. `capture.RULES` lists the blocks that are known by name.

    Args:
        model: Changed in place. `del model.forward` undoes it.
        deconv: Which transposed convolutions become ours: depthwise upsampling ("auto"), all
            ("always") or none ("never").
        memory_format: Of our ops' outputs. Use `torch.channels_last` with a channels-last model.
        lookup: Whether RAFT's lookup stores its volume: "volume", "on_demand", or "auto" to store
            it on each call whose shapes show that it is small.

    Returns:
        `model` itself.
    """
    deconv_policy.check(deconv)
    lookup_policy.check(lookup)
    check_memory_format(memory_format)
    # `torch.compile` wraps a model, and traces the one inside.
    module = getattr(model, "_orig_mod", model)
    previous = _own_forward_of(module)
    if isinstance(earlier := vars(module).get("forward"), _Swap):
        earlier.remove()
    _Forward(module, deconv, previous, memory_format, lookup).install()
    return model
