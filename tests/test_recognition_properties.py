"""Recognition's proofs against brute force, and against damaged spellings."""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import spellings
from support.onnx_files import assert_same, run
from support.spellings import feed, stock

import trt_plugins
from trt_plugins.onnx.recognition import polynomials
from trt_plugins.onnx.recognition.cases import ALWAYS, larger, smaller
from trt_plugins.onnx.recognition.polynomials import Symbol, evaluate, quotient


def random_size(draw, symbols, depth=3):
    """A size as a polynomial, and as a plain function of the symbols' values."""
    if not depth:
        symbol, number = draw.choice(symbols), draw.randint(-4, 4)
        return symbol.expr + number, lambda values: values[symbol] + number
    (a, f), (b, g) = (random_size(draw, symbols, draw.randrange(depth)) for _ in range(2))
    k = draw.randint(2, 4)
    return draw.choice(
        [
            (a - b, lambda values: f(values) - g(values)),
            (a * b, lambda values: f(values) * g(values)),
            (a * k + b, lambda values: f(values) * k + g(values)),
            (quotient(a, k), lambda values: f(values) // k),
            (larger(a, b), lambda values: max(f(values), g(values))),
            (smaller(a, k), lambda values: min(f(values), k)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_what_is_proved_of_sizes_is_true(seed):
    draw, symbols = random.Random(seed), [Symbol(True, 1), Symbol(True, 1)]
    points = [dict(zip(symbols, x, strict=True)) for x in itertools.product(range(1, 10), repeat=2)]
    proofs = 0
    for _ in range(100):
        (premise, holds), (claim, value) = (random_size(draw, symbols) for _ in range(2))
        assert all(evaluate(claim, point.get) == value(point) for point in points)
        assert polynomials.denominator_of(claim) == 1
        if not any(case.sort([claim])[1] for case in ALWAYS.sort([premise])[0]):
            proofs += 1
            assert all(value(point) >= 0 for point in points if holds(point) >= 0)
    assert proofs > 10


def damage(model, draw):
    """Changes one whole number, or cuts or reverses an axis of one kind of node."""
    nodes = model.graph.node
    if draw.random() < 0.5:
        tensors = [node.attribute[0].t for node in nodes if node.op_type == "Constant"]
        tensor = draw.choice([x for x in tensors if x.data_type == onnx.TensorProto.INT64])
        array = numpy_helper.to_array(tensor).copy()
        at = draw.randrange(array.size)
        array.flat[at] = draw.choice([64, -1, 0, int(array.flat[at]) % 100 + 1])
        tensor.CopyFrom(numpy_helper.from_array(array))
        return
    start, end, step = draw.choice([(0, 12, 1), (-12, 2**62, 1), (-1, -(2**62), -1)])
    given = {"start": start, "end": end, "axis": draw.choice([-1, -2]), "step": step}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array([x]), name) for name, x in given.items()
    )
    op_type = draw.choice(
        [x.op_type for x in nodes if x.op_type in ("Pad", "ReduceSum", "ReduceMean")]
    )
    for at in reversed([at for at, node in enumerate(nodes) if node.op_type == op_type]):
        result, nodes[at].output[0] = nodes[at].output[0], f"whole_{at}"
        nodes.insert(at + 1, helper.make_node("Slice", [f"whole_{at}", *given], [result]))


@pytest.mark.parametrize(
    "name", ["correlation_by_unfold", "stereo_by_padded_planes", "carafe_by_einsum"]
)
def test_a_damaged_spelling_keeps_its_results(name, tmp_path):
    channels = spellings.CHANNELS_OF_B.get(name, 6)
    feeds = [feed(size, channels) for size in [(2, 7, 10), (1, 2, 3), (1, 13, 70)]]
    stock(getattr(spellings, name), tmp_path, feeds[0])
    source, target, outcomes = tmp_path / "damaged.onnx", tmp_path / "target.onnx", set()
    for seed in range(25):
        model = onnx.load(tmp_path / "stock.onnx")
        damage(model, random.Random(seed))
        model.graph.output[0].type.tensor_type.ClearField("shape")
        onnx.save(model, source)
        is_replaced = bool(trt_plugins.convert(source, target).plugin_nodes)
        for inputs in feeds * is_replaced:
            try:
                expected = run(source, **inputs)
            except Exception:
                continue
            assert_same(run(target, **inputs), expected, f"seed {seed}")
            outcomes.add("compared")
        outcomes.add(is_replaced)
    assert outcomes == {True, False, "compared"}
