"""Adds two runners to `polygraphy run`.

Its own ONNX Runtime runner takes no library, and its --plugins opens a file before TensorRT is
imported, when the shim has nothing to register with.
"""

from typing import Any

from polygraphy import util
from polygraphy.tools.args import ModelArgs, OnnxLoadArgs, OnnxrtSessionArgs, TrtRunnerArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

from trt_plugins.errors import PluginError, import_extra
from trt_plugins.runtime.engine import register_plugins
from trt_plugins.runtime.session import ort_session


class SessionWithPlugins:
    """Polygraphy's SessionFromOnnx, with our ops. A provider's name may be shortened, as there."""

    def __init__(self, model: Any, providers: list[str] | None = None) -> None:
        self.model, self.providers = model, providers or ["cpu"]

    def __call__(self) -> Any:
        available = import_extra("onnxruntime").get_available_providers()
        matched = [util.find_str_in_iterable(name, available) for name in self.providers]
        if None in matched:
            raise PluginError(f"the providers {self.providers} are not all among {available}")
        return ort_session(util.invoke_if_callable(self.model)[0], matched)


class OnnxRuntimeArgs(BaseRunnerArgs):
    """
    ONNX-Runtime Inference with trt_plugins: running models that have trt_plugins nodes.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
        - OnnxrtSessionArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "ONNX-Runtime with trt_plugins", "trt-plugins-onnxrt"

    def add_to_script_impl(self, script: Any) -> None:
        loading = self.arg_groups[OnnxLoadArgs]
        model = (
            loading.add_to_script(script, serialize_model=True)
            if loading.must_use_onnx_loader()
            else self.arg_groups[ModelArgs].path
        )
        script.add_import(imports=["SessionWithPlugins"], frm=__name__)
        script.add_import(imports=["OnnxrtRunner"], frm="polygraphy.backend.onnxrt")
        session = make_invocable(
            "SessionWithPlugins", model, providers=self.arg_groups[OnnxrtSessionArgs].providers
        )
        script.add_runner(
            make_invocable("OnnxrtRunner", script.add_loader(session, "build_session_with_plugins"))
        )


def register_with_tensorrt() -> None:
    register_plugins(import_extra("tensorrt"))


class TensorRTArgs(BaseRunnerArgs):
    """
    TensorRT Inference with trt_plugins: as --trt, with trt_plugins registered first.

    Depends on:

        - TrtRunnerArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "TensorRT with trt_plugins", "trt-plugins-trt"

    def add_to_script_impl(self, script: Any) -> None:
        script.add_import(imports=["register_with_tensorrt"], frm=__name__)
        script.add_loader(make_invocable("register_with_tensorrt"), "registered")
        self.arg_groups[TrtRunnerArgs].add_to_script(script)


def argument_groups() -> list[BaseRunnerArgs]:
    return [OnnxRuntimeArgs(), TensorRTArgs()]
