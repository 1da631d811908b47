"""Runs a file on ONNX Runtime's CPU provider to see the values inside it."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx

from trt_plugins import files
from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs
from trt_plugins.runtime import inputs, profiles, runtimes
from trt_plugins.runtime.runtimes import Arrays


def values_inside(path: files.PathLike, names: Iterable[str], feed: Arrays) -> Arrays:
    """The file's outputs, and the named values of its main graph."""
    model = files.load_model(path)
    known = {info.name for info in model.graph.output} | set(feed)
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name)
        for name in dict.fromkeys(names)
        if name and name not in known
    )
    with tempfile.TemporaryDirectory() as folder:
        opened = Path(folder, "opened.onnx")
        files.write_model(model, opened)
        try:
            return feed | runtimes.load(runtimes.ORT_CPU, opened, feed).run()
        except ModuleNotFoundError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name}:{list(x.shape)}" for name, x in feed.items())
            raise PluginError(
                f"ONNX Runtime cannot run {path} on the CPU with inputs {shapes}: {first_line(error)}"
            ) from None


def make_inputs(
    path: files.PathLike,
    shapes: Mapping[str, profiles.Shape] | None = None,
    given: files.PathLike | None = None,
    seed: int = 0,
) -> Arrays:
    """The inputs in the .npz file `given`, and generated ones for the rest."""
    model, rng = files.load_model(path, weights=False), np.random.default_rng(seed)
    facts, feed = graphs.Facts(model), inputs.read_inputs(model, given) if given else {}
    sizes = inputs.input_shapes(
        model, {**(shapes or {}), **{name: x.shape for name, x in feed.items()}}, facts
    )
    special = {}
    for info in (info for info in graphs.graph_inputs(model) if info.name not in feed):
        dtype, shape = (
            onnx.helper.tensor_dtype_to_np_dtype(facts.types[info.name]),
            sizes[info.name],
        )
        if node := inputs.special_use(info.name, facts):
            special[info.name] = node
        feed[info.name] = np.asarray(
            np.zeros(shape)
            if node
            else np.ones(shape)
            if dtype.kind in "iub"
            else rng.standard_normal(shape),
            dtype,
        )
    if special:
        seen = values_inside(
            path,
            [name for node in special.values() for name in (node.input[0], node.output[0])],
            feed,
        )
        for name, node in special.items():
            values = inputs.meaningful(
                sizes[name], node, {key: x.shape for key, x in seen.items()}, rng
            )
            feed[name] = values.astype(feed[name].dtype)
    return feed
