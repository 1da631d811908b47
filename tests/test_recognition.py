"""Finding CARAFE and correlation by their arithmetic, in stock exports."""

import re
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from support import spellings
from support.onnx_files import assert_same, convert_and_compare, parse, random, run
from support.spellings import AXES, CHANNELS_OF_B, Pair, feed, stock

import trt_plugins
from trt_plugins import cli
from trt_plugins.onnx import recognition
from trt_plugins.onnx.recognition import correlation, formula

SPELLINGS = [name for name in vars(spellings) if re.match("carafe|convex|correlation|stereo", name)]
# The older exporter has no `Tensor.unfold` after a pad, and writes `diagonal` as a branch.
NEED_DYNAMO = ["carafe_by_matrix_product", "stereo_by_flipped_windows", "stereo_by_diagonals"]
# Batch, height and width: the example's, one row, and past any slice to 64.
SIZES = [(2, 7, 10), (1, 1, 4), (3, 66, 81)]


def op_types(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def assert_found(name, folder, is_dynamic, **options):
    feeds = [feed(size, CHANNELS_OF_B.get(name, 6)) for size in SIZES[: None if is_dynamic else 1]]
    model = stock(getattr(spellings, name), folder, feeds[0], (AXES, AXES) * is_dynamic, **options)
    converted, report = convert_and_compare(model, folder, *feeds)
    op = "Carafe" if name in CHANNELS_OF_B else "Correlation"
    assert report.plugin_nodes == {op: 1 + ("twice" in name)}, report
    assert len(report.replaced) == report.plugin_nodes[op] and not report.kept
    assert all("compared on random inputs" in line for line in report.replaced)
    assert not {"ReduceSum", "ReduceMean", "MatMul", "Einsum"} & set(op_types(converted))
    return converted


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", [name for name in SPELLINGS if name not in NEED_DYNAMO])
def test_spellings(name, is_dynamic, tmp_path):
    if name == "correlation_by_grids" and is_dynamic:
        model = stock(spellings.correlation_by_grids, tmp_path, feed(SIZES[0]))
        _, report = convert_and_compare(model, tmp_path)
        assert not report.plugin_nodes and "size" in report.kept[0]
    else:
        assert_found(name, tmp_path, is_dynamic)


@pytest.mark.parametrize("name", [*NEED_DYNAMO, "stereo_by_assignment"])
def test_spellings_from_dynamo(name, tmp_path):
    assert_found(name, tmp_path, is_dynamic=True, dynamo=True)


@pytest.mark.parametrize(
    "name", ["carafe_by_einsum", "correlation_with_activations", "stereo_by_assignment"]
)
def test_nothing_else_remains(name, tmp_path):
    assert len(op_types(assert_found(name, tmp_path, is_dynamic=True))) == 1


@pytest.mark.parametrize("name", ["convex_upsampling", "stereo_normalised"])
def test_opset_11(name, tmp_path):
    assert_found(name, tmp_path, is_dynamic=True, opset_version=11)


@pytest.mark.parametrize("name", spellings.LOOK_ALIKES)
def test_look_alikes_stay_and_are_reported(name, tmp_path):
    function, reason = spellings.LOOK_ALIKES[name]
    model = stock(function, tmp_path, feed(SIZES[0]))
    converted, report = convert_and_compare(model, tmp_path, feed(SIZES[0]))
    assert op_types(converted) == op_types(model)
    (line,) = report.kept
    assert re.search(reason, line) and "trt_plugins.ops." in line


def attention_in_shifted_windows(a, b):
    def tiles(x):
        x = x[..., :6, :].roll((1, 1), (2, 3)).unflatten(3, (5, 2)).unflatten(2, (3, 2))
        return x.permute(0, 2, 4, 3, 5, 1).flatten(3, 4)

    mixed = (tiles(a) @ tiles(b).transpose(3, 4)).softmax(4) @ tiles(a.sigmoid())
    return mixed.roll(1, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a * spellings.shifted(b, 1)[0]).sum(1),
        lambda a, b: (spellings.windows(a, 1) * b[:, :1, None]).sum(2),
        lambda a, b: torch.stack([a * moved for moved in spellings.shifted(b, 1)], 1),
        lambda a, b: torch.cat(
            [(x * y).sum(1) for x, y in zip(a.split(1, 1), b.split(1, 1), strict=True)]
        ),
        attention_in_shifted_windows,
    ],
    ids=["one shift", "a kernel of 1", "no sum", "heads", "attention"],
)
def test_what_gains_nothing_stays_without_a_word(function, tmp_path):
    model = stock(function, tmp_path, feed(SIZES[0]), axes=())
    converted, report = convert_and_compare(model, tmp_path)
    assert op_types(converted) == op_types(model) and not report.kept


def test_a_size_of_its_own_does_no_harm_in_a_file_of_fixed_sizes(tmp_path):
    model = stock(spellings.LOOK_ALIKES["cut to 64 columns"][0], tmp_path, feed(SIZES[0]), axes=())
    assert convert_and_compare(model, tmp_path, feed(SIZES[0]))[1].plugin_nodes == {
        "Correlation": 1
    }


def test_a_crop_before_the_region_is_kept(tmp_path):
    def cropped(a, b):
        return spellings.correlation_by_slices(a[..., :64], b[..., :64])

    model = stock(cropped, tmp_path, feed(SIZES[0]))
    _, report = convert_and_compare(model, tmp_path, *map(feed, SIZES))
    assert report.plugin_nodes == {"Correlation": 1}


def shifted_to_the_left(a, b):
    padded = torch.nn.functional.pad(b, (0, 3))
    return spellings.volume(a, [padded[..., d : d + a.shape[3]] for d in range(4)])


def test_a_crop_of_one_map_leaves_the_region(tmp_path):
    """Past 64 columns the maps differ in width, which the original allows and our node would not."""

    def cropped(a, b):
        return shifted_to_the_left(a[..., :64], b)

    _, report = convert_and_compare(
        stock(cropped, tmp_path, feed(SIZES[0])), tmp_path, *map(feed, SIZES)
    )
    assert not report.plugin_nodes and len(report.kept) == 1


@pytest.mark.parametrize("name", ["correlation_by_slices", "carafe_by_einsum"])
def test_one_sample_may_meet_a_batch(name, tmp_path):
    inputs = feed(SIZES[0], CHANNELS_OF_B.get(name, 6))
    model = stock(getattr(spellings, name), tmp_path, inputs, (AXES, AXES | {0: "m"}))
    singles = [inputs | {key: inputs[key][:1]} for key in "ab"]
    assert convert_and_compare(model, tmp_path, inputs, *singles)[1].plugin_nodes


@pytest.mark.parametrize(
    ("function", "is_found"), [(spellings.stereo_by_assignment, True), (shifted_to_the_left, False)]
)
def test_a_map_that_may_be_wider_than_the_other(function, is_found, tmp_path):
    """The stereo loop never reads the spare columns. The other reads them where our node has zeros."""
    model = stock(function, tmp_path, feed(SIZES[0]), (AXES, AXES | {3: "v"}))
    wider = feed(SIZES[0]) | {"b": random(2, 6, 7, 13)}
    _, report = convert_and_compare(model, tmp_path, feed(SIZES[0]), wider)
    assert bool(report.plugin_nodes) == is_found
    assert is_found or "give their axes the same names" in report.kept[0]


def test_sizes_that_must_match_are_checked_by_the_node(tmp_path):
    axes = AXES, {0: "n", 2: "rows", 3: "columns"}
    model = stock(spellings.correlation_by_unfold, tmp_path, feed(SIZES[0]), axes)
    _, report = convert_and_compare(model, tmp_path, *map(feed, SIZES))
    assert "refuses inputs whose sizes do not match" in report.replaced[0]
    with pytest.raises(Exception, match="b has shape"):
        run(tmp_path / "target.onnx", a=random(1, 6, 4, 5), b=random(1, 6, 1, 5))


def test_a_shape_inside_the_region_does_not_keep_it_running(tmp_path):
    def measuring(a, b):
        planes = [(a * moved).sum(1) for moved in spellings.shifted(b, 1)]
        return torch.stack(planes, 1), torch.ones_like(planes[3]) * planes[0].shape[2]

    converted, _ = convert_and_compare(
        stock(measuring, tmp_path, feed(SIZES[0])), tmp_path, *map(feed, SIZES)
    )
    assert "Correlation" in op_types(converted) and "ReduceSum" not in op_types(converted)


def test_the_trial_catches_a_wrong_proof(tmp_path, monkeypatch):
    monkeypatch.setattr(formula.Formula, "prove", lambda _: None)
    monkeypatch.setattr(correlation, "_is_mean", lambda *_: True)
    model = stock(spellings.stereo_by_negative_padding, tmp_path, feed(SIZES[0]))
    _, report = convert_and_compare(model, tmp_path, feed(SIZES[0]))
    assert "differs from our node on random inputs" in report.kept[0]


@pytest.mark.parametrize("name", ["convex_upsampling", "stereo_divided_by_norms"])
def test_half_precision_file(name, tmp_path):
    inputs = feed(SIZES[0], CHANNELS_OF_B.get(name, 6), np.float16)
    converted, report = convert_and_compare(
        stock(getattr(spellings, name), tmp_path, inputs), tmp_path, inputs
    )
    assert report.plugin_nodes and "Cast" not in op_types(converted)[-3:]


def test_float64_is_kept(tmp_path):
    inputs = feed(SIZES[0], dtype=np.float64)
    _, report = convert_and_compare(
        stock(spellings.correlation_by_slices, tmp_path, inputs), tmp_path
    )
    assert "its type is DOUBLE" in report.kept[0]


@pytest.fixture(scope="module")
def stereo(tmp_path_factory):
    model = stock(spellings.stereo_by_assignment, tmp_path_factory.mktemp("stereo"), feed(SIZES[0]))
    return lambda: onnx.ModelProto.FromString(model.SerializeToString())


@pytest.mark.parametrize(("after", "is_found"), [("ScatterND", True), ("Mul", False)])
def test_quantisation_ends_a_region(stereo, after, is_found, tmp_path):
    model = stereo()
    nodes = list(model.graph.node)
    means = {node.input[0] for node in nodes if node.op_type == "ReduceMean"}
    at = (
        len(nodes) - 1
        if is_found
        else next(at for at, x in enumerate(nodes) if x.output[0] in means)
    )
    assert nodes[at].op_type == after
    result, nodes[at].output[0] = nodes[at].output[0], "exact"
    model.graph.node.insert(
        at + 1, helper.make_node("QuantizeLinear", ["exact", "step"], ["coarse"])
    )
    model.graph.node.insert(
        at + 2, helper.make_node("DequantizeLinear", ["coarse", "step"], [result])
    )
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.5), "step"))
    _, report = convert_and_compare(model, tmp_path, feed(SIZES[0]))
    assert bool(report.plugin_nodes) == is_found
    assert is_found or "DequantizeLinear" in report.kept[0]


def test_inside_a_branch(stereo, tmp_path):
    model = stereo()
    graph, result = model.graph, onnx.ValueInfoProto(name="y", type=model.graph.output[0].type)
    found = helper.make_graph(graph.node, "found", [], graph.output)
    other = helper.make_graph(
        [helper.make_node("Identity", ["a"], ["z"])], "other", [], [onnx.ValueInfoProto(name="z")]
    )
    del graph.node[:], graph.output[:]
    result.type.tensor_type.shape.dim[1].dim_param = "planes"
    graph.node.append(helper.make_node("If", ["flag"], ["y"], then_branch=found, else_branch=other))
    graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    graph.output.append(result)
    feeds = [feed(size) | {"flag": np.array(flag)} for size in SIZES for flag in (True, False)]
    assert convert_and_compare(model, tmp_path, *feeds)[1].plugin_nodes == {"Correlation": 1}


def scripted_loop(left, right):
    planes = torch.zeros_like(left)
    for d in range(left.shape[1]):
        planes[:, d, :, d:] = (left[:, :, :, d:] * right[:, :, :, : left.shape[3] - d]).mean(1)
    return planes


def four_diagonals(left, right):
    scores = left.permute(0, 2, 3, 1) @ right.permute(0, 2, 1, 3)
    return torch.cat([scores.diagonal(-d, 2, 3) for d in range(4)], 2)


@pytest.mark.parametrize("function", [scripted_loop, four_diagonals])
def test_control_flow_is_reported(function, tmp_path):
    traceable = torch.jit.script(function) if function is scripted_loop else function
    _, report = convert_and_compare(stock(traceable, tmp_path, feed(SIZES[0])), tmp_path)
    (line,) = report.kept
    assert "through a branch or a loop" in line


def test_inside_a_local_function(stereo, tmp_path):
    model = stereo()
    graph, result = model.graph, model.graph.output[0].name
    body = helper.make_function("local", "volume", "ab", [result], graph.node, model.opset_import)
    del graph.node[:]
    graph.node.append(helper.make_node("volume", "ab", [result], domain="local"))
    model.functions.append(body)
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert convert_and_compare(model, tmp_path, *map(feed, SIZES))[1].plugin_nodes == {
        "Correlation": 1
    }


def test_external_data(tmp_path):
    model = stock(spellings.correlation_by_grids, tmp_path, inputs := feed(SIZES[0]), axes=())
    source, target = tmp_path / "source.onnx", tmp_path / "target.onnx"
    onnx.save(model, source, save_as_external_data=True, size_threshold=200, convert_attribute=True)
    assert trt_plugins.convert(source, target).plugin_nodes == {"Correlation": 1}
    assert_same(run(target, **inputs), run(tmp_path / "stock.onnx", **inputs))


def test_a_constant_that_a_caller_may_override_is_no_constant(stereo, tmp_path):
    model = stereo()
    last_slice = [
        node for node in model.graph.node if node.op_type == "Slice" and node.input[0] == "a"
    ][-1]
    last_slice.input[1] = "start"
    model.graph.initializer.append(numpy_helper.from_array(np.array([3]), "start"))
    model.graph.input.append(helper.make_tensor_value_info("start", onnx.TensorProto.INT64, [1]))
    inputs = feed(SIZES[0]) | {"start": np.array([9])}
    converted, _ = convert_and_compare(model, tmp_path, inputs)
    assert any("start" in node.input for node in converted.graph.node)


@pytest.mark.parametrize(
    ("node", "b_shape"),
    [
        ("Carafe<kernel_size=5, group=2, scale=2, from_logits=1>", "N,200,H,W"),
        ("Carafe<kernel_size=3, scale=1>", "N,9,H,W"),
        ("Correlation<shifts=[3,3], strides=[2,2]>", "N,6,H,W"),
        ("Correlation<shifts=[1,4], first_shift=[0,0], shift_step=[1,-1], group=2>", "N,6,H,W"),
        (
            "Correlation<shifts=[3,2], kernel_shape=[3,2], dilations=[2,1], pads=[2,0,2,1]>",
            "N,6,H,W",
        ),
        ('Correlation<shifts=[3,3], metric="absolute_difference">', "N,6,H,W"),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_portable_forms_convert_back(node, b_shape, is_dynamic, tmp_path):
    text = f"g (float[N,6,H,W] a, float[{b_shape}] b) => (float[?,?,?,?] y) {{ y = trt_plugins.{node}(a, b) }}"
    text = text if is_dynamic else text.replace("N,", "2,").replace("H,W", "7,10")
    standard, report = convert_and_compare(parse(text), tmp_path, portable=True)
    assert not report.plugin_nodes
    feeds = [feed(size, int(b_shape.split(",")[1])) for size in SIZES[: None if is_dynamic else 1]]
    assert op_types(convert_and_compare(standard, tmp_path, *feeds)[0]) == [node.split("<")[0]]


def test_full_hd_is_proved_without_running(tmp_path):
    model = stock(spellings.correlation_by_unfold, tmp_path, feed(SIZES[0]))
    for given in model.graph.input:
        for size, number in zip(given.type.tensor_type.shape.dim, (1, 6, 1080, 1920), strict=True):
            size.dim_value = number
    (line,) = convert_and_compare(model, tmp_path)[1].replaced
    assert line.endswith(": proved")


def test_it_stops_at_its_budget(stereo, tmp_path, monkeypatch):
    monkeypatch.setattr(recognition, "BUDGET_SECONDS", 0)
    _, report = convert_and_compare(stereo(), tmp_path, feed(SIZES[0]))
    assert not report.plugin_nodes and "stopped at its budget of 0 s" in report.kept[0]


def test_it_is_skipped_without_onnx_runtime(stereo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    _, report = convert_and_compare(stereo(), tmp_path)
    assert not report.plugin_nodes and "skipped, since ONNX Runtime" in str(report)


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [([], "1 Correlation"), (["--no-recognise"], "none"), (["--portable"], "none")],
)
def test_command_line(stereo, flags, nodes, tmp_path, capsys):
    onnx.save(stereo(), path := tmp_path / "model.onnx")
    assert cli.main(["convert", str(path), str(path), *flags]) == 0
    assert f"Plugin nodes: {nodes}\n" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_export_checks_what_it_recognised(dtype, tmp_path):
    model, path = Pair(spellings.correlation_with_activations), tmp_path / "model.onnx"
    example = tuple(torch.randn(2, 2, 6, 7, 10))
    options = {"dynamo": False, "input_names": ["a", "b"], "dynamic_axes": {"a": AXES, "b": AXES}}
    report = trt_plugins.export(model, example, path, dtype=dtype, **options)
    assert report.plugin_nodes == {"Correlation": 1} and "3×3 shifts" in report.replaced[0]
    assert len(report.checked_on) > 1 and not report.departures
    assert not trt_plugins.export(model, example, path, recognise=False, **options).plugin_nodes
