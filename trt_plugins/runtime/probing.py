"""Runs a file on ONNX Runtime's CPU provider to see the values inside it."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trt_plugins import files
from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import inputs, profiles, runtimes
from trt_plugins.runtime.runtimes import Arrays


def run_on_cpu(
    path: files.PathLike, feed: Arrays, shown_as: files.PathLike | None = None
) -> Arrays:
    """The file's outputs. An error names the file `shown_as`, if this one is a copy of it."""
    try:
        return runtimes.load(runtimes.ORT_CPU, path, feed).run()
    except ModuleNotFoundError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name}:{list(x.shape)}" for name, x in feed.items())
        raise PluginError(
            f"ONNX Runtime cannot run {shown_as or path} on the CPU with inputs {shapes}: {first_line(error)}"
        ) from None


def values_inside(path: files.PathLike, names: Iterable[str], feed: Arrays) -> Arrays:
    """The file's inputs and outputs, and the named values of its main graph."""
    model = storage.load_model(path)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    hidden = [
        values[name]
        for name in dict.fromkeys(names)
        if name not in feed and not values[name].is_graph_output()
    ]
    if not hidden:
        return feed | run_on_cpu(path, feed)
    model.graph.outputs.extend(hidden)
    with tempfile.TemporaryDirectory() as folder:
        storage.write_model(model, opened := Path(folder, "opened.onnx"))
        return feed | run_on_cpu(opened, feed, shown_as=path)


def make_inputs(
    path: files.PathLike,
    shapes: Mapping[str, profiles.Shape] | None = None,
    given: files.PathLike | None = None,
    seed: int = 0,
) -> Arrays:
    """The inputs in the .npz file `given`, and generated ones for the rest."""
    model, rng = storage.load_model(path), np.random.default_rng(seed)
    feed = inputs.read_inputs(model, given) if given else {}
    sizes = inputs.input_shapes(
        model, {**(shapes or {}), **{name: x.shape for name, x in feed.items()}}
    )
    profiles.check_memory({name: shape for name, shape in sizes.items() if name not in feed})
    special = {}
    for value in graphs.graph_inputs(model):
        if (name := graphs.name_of(value)) in feed:
            continue
        dtype, shape = inputs.numpy_type(value), sizes[name]
        if node := inputs.special_use(value):
            special[name] = node
            values = np.zeros(shape)
        elif dtype.kind in "iub":
            values = np.ones(shape)
        else:
            values = rng.standard_normal(shape)
        feed[name] = np.asarray(values, dtype)
    if special:
        seen = values_inside(
            path,
            [name for node in special.values() for name in inputs.first_names(node)],
            feed,
        )
        for name, node in special.items():
            values = inputs.meaningful(
                sizes[name], node, {key: x.shape for key, x in seen.items()}, rng
            )
            feed[name] = values.astype(feed[name].dtype)
    return feed
