"""TensorRT-RTX in a child process. It has no plugins, and aborts on a file that holds one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir

from trt_plugins.onnx import graphs, inference, storage

ROOT = Path(__file__).parents[2]
INSTALLED = [path.parent for path in ROOT.glob("build/tensorrt-rtx/*/tensorrt_rtx_bindings")]


class Builder:
    def __init__(self):
        self._process = None

    def _start(self):
        path = os.pathsep.join(map(str, (INSTALLED[0], ROOT, ROOT / "tests")))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "support.in_rtx_builder"],
            env={**os.environ, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def error(self, path, shapes=None, **options):
        """Builds `path` into an engine beside it. Gives the error's text, or None."""
        if self._process is None:
            self._start()
        engine = path.with_suffix(".engine")
        engine.unlink(missing_ok=True)
        request = {"onnx_path": str(path), "engine_path": str(engine), "shapes": shapes, **options}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self.close()
            raise AssertionError("the builder crashed")
        error = json.loads(answer)
        assert engine.exists() == (error is None)
        return error

    def close(self):
        if self._process:
            self._process.communicate()
            self._process = None


def cut_out_our_nodes(path):
    """What our nodes give becomes inputs of the file, and what they take becomes outputs."""
    model = storage.load_model(path)
    inference.infer_types(model)
    graph = model.graph
    for node in list(filter(graphs.is_ours, graph)):
        for operand in graphs.inputs_of(node):
            if operand.producer() and not operand.is_graph_output():
                graph.outputs.append(operand)
        for result in node.outputs:
            given = ir.Value(name=result.name, type=result.type, shape=result.shape)
            result.replace_all_uses_with(given, replace_graph_outputs=True)
            graph.inputs.append(given)
        graph.remove(node, safe=True)
    for value in [value for value in graph.outputs if not value.producer()]:
        graph.outputs.remove(value)
    del model.opset_imports["trt_plugins"]
    storage.write_model(model, path)
