"""The model as Triton's Python back end calls it. This runs in a process that Triton starts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from trt_plugins.errors import first_line

from . import batching, model_file
from .batching import Arrays


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        settings = json.loads(config["parameters"]["settings"]["string_value"])
        self._model = model_file.load(
            Path(settings["path"]), settings["device"], settings["max_graphs"]
        )
        self._input_ranks: dict[str, int] = settings["input_ranks"]
        self._least_rows: int = settings["least_rows"]
        self._is_batched = config["max_batch_size"] > 0

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Triton has checked names, types and shapes, and joins only requests of equal sizes."""
        try:
            answers = self._run([self._inputs_of(request) for request in requests])
        except Exception as error:  # Whatever a request causes, its client is told.
            reason = first_line(error)
        else:
            return [self._response(answer) for answer in answers]
        if len(requests) == 1:
            return [triton.InferenceResponse(error=triton.TritonError(reason))]
        triton.Logger.log_warn(f"A batch failed, so its requests run one by one: {reason}")
        return [self.execute([request])[0] for request in requests]

    def finalize(self) -> None:
        self._model.close()

    def _run(self, requests: list[Arrays]) -> list[Arrays]:
        if self._is_batched:
            return batching.run_together(self._model, requests, self._least_rows)
        return [self._model(request) for request in requests]

    def _inputs_of(self, request: Any) -> Arrays:
        """Without the last axis of size 1 that `repository.served_shape` may have added."""
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        return {name: x.reshape(x.shape[: self._input_ranks[name]]) for name, x in arrays.items()}

    def _response(self, outputs: Arrays) -> Any:
        least_rank = 2 if self._is_batched else 1
        return triton.InferenceResponse(
            [
                triton.Tensor(
                    name, np.ascontiguousarray(y[..., None] if y.ndim < least_rank else y)
                )
                for name, y in outputs.items()
            ]
        )
