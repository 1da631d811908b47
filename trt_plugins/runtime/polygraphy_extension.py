"""Adds --trt-plugins-onnxrt to `polygraphy run`, whose own ONNX Runtime runner takes no library.

TensorRT needs no extension: `--trt --plugins "$(trt-plugins path --shim)"` loads our plugins.
"""

from typing import Any

from polygraphy import util
from polygraphy.tools.args import ModelArgs, OnnxLoadArgs, OnnxrtSessionArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

from trt_plugins.errors import PluginError, import_extra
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


class RunnerArgs(BaseRunnerArgs):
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


def argument_groups() -> list[BaseRunnerArgs]:
    return [RunnerArgs()]
