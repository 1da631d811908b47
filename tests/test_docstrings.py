"""Everything public says what it is for, and names its arguments."""

import dataclasses
import inspect
import re

import pytest

import trt_plugins
from trt_plugins.detection.base import Detector
from trt_plugins.detection.mmdetection.adapter import MMDetection
from trt_plugins.detection.torchvision_rcnn import TorchvisionRcnn
from trt_plugins.onnx.report import Report
from trt_plugins.runtime.engine import Engine
from trt_plugins.runtime.onnx_model import OnnxModel
from trt_plugins.runtime.patching import Patch

# Users get these from a function, and never call their constructors.
RETURNED = (Detector, Engine, OnnxModel, Patch, Report)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("trt_plugins")


def public_in(module):
    """The module, and the modules, functions and classes that it offers."""
    yield module
    if hasattr(module, "__all__"):
        offered = [getattr(module, name) for name in module.__all__]
    else:
        offered = [
            thing
            for name, thing in vars(module).items()
            if not name.startswith("_") and getattr(thing, "__module__", None) == module.__name__
        ]
    for thing in offered:
        if inspect.ismodule(thing):
            yield from public_in(thing)
        elif inspect.isfunction(thing) or inspect.isclass(thing):
            yield thing


def public_methods(cls):
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        is_public = name == "__call__" or not name.startswith("_")
        # PyTorch documents `extra_repr`, and is its only caller.
        if is_public and name != "extra_repr" and inspect.isroutine(function) and is_ours(function):
            yield function


def name_of(thing):
    return thing.__name__ if inspect.ismodule(thing) else f"{thing.__module__}.{thing.__qualname__}"


def arguments_of(thing):
    if inspect.ismodule(thing) or thing is trt_plugins.PluginError:
        return []
    if thing in RETURNED and not dataclasses.is_dataclass(thing):
        return []
    return [name for name in inspect.signature(thing).parameters if name != "self"]


def entries(docstring, title):
    section = re.search(rf"^{title}:\n((?: .*\n?)*)", docstring, re.MULTILINE)
    return re.findall(r"^    (\w+): \S", section[1], re.MULTILINE) if section else None


OFFERED = [*public_in(trt_plugins), *RETURNED]
METHODS = [method for cls in filter(inspect.isclass, OFFERED) for method in public_methods(cls)]
METHODS += [MMDetection.forward, TorchvisionRcnn.forward]
PUBLIC = {name_of(thing): thing for thing in OFFERED + METHODS}


def test_the_search_reaches_each_kind_of_name():
    assert {
        "trt_plugins.ops._carafe.carafe",
        "trt_plugins.nn.MaxUnpool.forward",
        "trt_plugins.compat.cntk.pooling",
        "trt_plugins.compat.raft.CorrBlock.__call__",
        "trt_plugins.capture.rules.Rule",
        "trt_plugins.runtime.onnx_model.OnnxModel.captured_shapes",
    } <= set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_names_each_argument(name):
    thing = PUBLIC[name]
    # Not `inspect.getdoc`, which would take a base class's.
    docstring, arguments = inspect.cleandoc(thing.__doc__ or ""), arguments_of(thing)
    assert docstring
    if (listed := entries(docstring, "Attributes" if thing is Report else "Args")) is not None:
        assert listed == arguments
    else:
        assert [name for name in arguments if not re.search(rf"`{name}\b", docstring)] == []


def test_function_that_lists_its_arguments_also_gives_its_result():
    for function in filter(inspect.isfunction, OFFERED):
        if "Args:" in function.__doc__ and function.__annotations__["return"] is not None:
            assert "Returns:" in function.__doc__, name_of(function)
