"""Runs `build_engine` on TensorRT-RTX, which builds standard graphs without a GPU.

Each line of the standard input holds its arguments as JSON. The answer is the error, or null.
"""

import functools
import json
import os
import sys

import tensorrt_rtx_bindings as trt

sys.modules["tensorrt"] = sys.modules["tensorrt_rtx"] = trt
os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"

from polygraphy.backend import trt as backend  # noqa: E402

import trt_plugins  # noqa: E402


def for_ada(create_config, *arguments, **settings):
    """With no GPU to ask, the builder must be told which one to build for."""
    config = create_config(*arguments, **settings)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    return config


def main():
    backend.create_config = functools.partial(for_ada, backend.create_config)
    # Polygraphy logs to the standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        error = None
        try:
            trt_plugins.build_engine(**json.loads(line))
        except trt_plugins.PluginError as caught:
            error = str(caught)
        print(json.dumps(error), file=answers, flush=True)


if __name__ == "__main__":
    main()
