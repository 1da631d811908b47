"""`convert` among scopes, functions, overridable inputs, old opsets and foreign nodes."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from support.onnx_files import assert_same, convert_and_compare, parse, random, run

import trt_plugins
from trt_plugins import PluginError

X, W = random(1, 2, 4, 5), random(2, 1, 2, 2)
UP = "ConvTranspose<group = 2, strides = [2, 2]>"
CORNER = 'trt_plugins.CornerPool<mode = "left">'
HEAD = "g (float[1, 2, 4, 5] x) => (float[?, ?, ?, ?] y)"


def op_types(model):
    return [node.op_type for node in model.graph.node]


def test_sibling_branches_that_reuse_names(tmp_path):
    def branch(high, kind):
        return f"""b () => (float[?, ?, ?, ?] out) <float low = {{0}}, float high = {{{high}}}> {{
            typed = Cast<to = {kind}>(x)
            values, indices = MaxPool<kernel_shape = [1, 1]>(typed)
            moved = Cast<to = 1>(indices)
            sums = {UP}(moved, w)
            out = Clip(sums, low, high)
        }}"""

    model = parse(
        f"""g (bool flag, float[1, 2, 4, 5] x) => (float[?, ?, ?, ?] y) {{
            y = If(flag) <then_branch = {branch(6, 1)}, else_branch = {branch(1, 11)}>
        }}""",
        w=W,
    )
    feeds = [{"flag": np.array(flag), "x": X} for flag in (True, False)]
    _, report = convert_and_compare(model, tmp_path, *feeds)
    assert report.plugin_nodes == {"PoolND": 1, "Deconv": 2}


def test_result_that_a_subgraph_uses_too_is_not_absorbed(tmp_path):
    model = parse(
        f"""g (bool flag, float[1, 2, 4, 5] x) => (float[?, ?, ?, ?] y) {{
            sums = {UP}(x, w)
            active = Relu(sums)
            y = If(flag) <then_branch = a () => (float[?, ?, ?, ?] p) {{ p = Neg(sums) }},
                          else_branch = b () => (float[?, ?, ?, ?] q) {{ q = Neg(active) }}>
        }}""",
        w=W,
    )
    feeds = [{"flag": np.array(flag), "x": X} for flag in (True, False)]
    assert op_types(convert_and_compare(model, tmp_path, *feeds)[0]) == ["Deconv", "Relu", "If"]


@pytest.mark.parametrize("portable", [False, True])
def test_loop_whose_value_grows_and_scan(portable, tmp_path):
    model = parse(
        f"""g (float[1, 2, 4, 5] x, float[3, 1, 2, 4, 5] xs) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?, ?] ys)
            <int64 steps = {{3}}> {{
            grown = Loop(steps, , x) <body = l (int64 at, bool go, float[?, ?, ?, ?] small)
                => (bool again, float[?, ?, ?, ?] large) {{
                again = Identity(go)
                pooled = {CORNER}(small)
                large = {UP}(pooled, w)
            }}>
            y = {CORNER}(grown)
            ys = Scan(xs) <num_scan_inputs = 1, body = s (one) => (float[1, 2, 4, 5] each) {{ each = {CORNER}(one) }}>
        }}""",
        opset=13,
        w=W,
    )
    feed = {"x": X, "xs": random(3, 1, 2, 4, 5)}
    _, report = convert_and_compare(model, tmp_path, feed, portable=portable)
    assert report.plugin_nodes == ({} if portable else {"CornerPool": 3, "Deconv": 1})


def test_overridable_initializers_are_not_constants(tmp_path):
    model = parse(
        f"""g (float[1, 2, 4, 5] x, float high, int64[4] shape) => (float[?, ?, ?, ?] y)
            <float low = {{0}}, float high = {{6}}, int64[4] shape = {{1, 2, 8, 10}}> {{
            sums = {UP}(x, w)
            clipped = Clip(sums, low, high)
            moved = Reshape(clipped, shape)
            y = {CORNER}(moved)
        }}""",
        w=W,
    )
    other = {"x": X, "high": np.array(20, np.float32), "shape": np.array([1, 2, 2, 40])}
    for portable in (False, True):
        written, _ = convert_and_compare(model, tmp_path, {"x": X}, other, portable=portable)
        assert written.graph.input == model.graph.input


@pytest.mark.parametrize("portable", [False, True])
def test_functions(portable, tmp_path):
    """With a default attribute, a left-out input and output, and an input that is passed through."""
    header = '<domain: "local", opset_import: ["": 14, "trt_plugins": 1]>'
    model = parse(
        f"""g (float[1, 2, 4, 5] x) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] same) {{
            negative = local.Other(x)
            first, same = local.Up(negative, w)
            y = local.Up<step = [1, 2]>(first, w)
        }}
        {header} Up <step: ints = [2, 2]> (a, weight, bias) => (b, a) {{
            pooled = {CORNER}(a)
            b = ConvTranspose<group = 2, strides: ints = @step>(pooled, weight, bias)
        }}
        {header} Other (a) => (b) {{ b = Neg(a) }}""",
        opset=15,
        w=W,
    )
    onnx.save(model, tmp_path / "source.onnx")
    report = trt_plugins.convert(tmp_path / "source.onnx", tmp_path / "out.onnx", portable=portable)
    assert report.plugin_nodes == ({} if portable else {"CornerPool": 2, "Deconv": 2})
    assert not report.foreign_nodes
    written = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert [function.name for function in written.functions] == ["Other"]

    expected = -X
    for steps in ((2, 2), (1, 2)):
        pooled = torch.tensor(expected).flip(3).cummax(3).values.flip(3)
        expected = torch.conv_transpose2d(pooled, torch.tensor(W), None, steps, groups=2).numpy()
    assert_same(run(tmp_path / "out.onnx", x=X), [expected, -X])


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape = [1, 1], strides = [2, 3], ceil_mode = 1>(x)",
        "AveragePool<kernel_shape = [2, 2], strides = [3, 2], pads = [0, 1, 1, 1], ceil_mode = 1>(x)",
        'ConvTranspose<strides = [3, 2], auto_pad = "SAME_UPPER">(x, w)',
        'ConvTranspose<strides = [2, 2], output_padding = [1, 1], auto_pad = "SAME_LOWER">(x, w)',
    ],
)
def test_sizes_that_onnx_mispredicts_are_not_baked_in(node, tmp_path):
    model = parse(
        f"{HEAD} {{ z = {node} y = trt_plugins.PoolND<kernel_shape = [2, 2], centered = [1, 1]>(z) }}",
        w=W,
    )
    convert_and_compare(model, tmp_path, {"x": X}, portable=True)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ('kernel_shape = [1, 1], strides = [4, 5], auto_pad = "SAME_UPPER"', "stride above"),
        ('kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_LOWER"', "dilations"),
        ('kernel_shape = [3, 2], strides = [2, 2], auto_pad = "VALID", ceil_mode = 1', "ceil_mode"),
        ("kernel_shape = [2, 2], dilations = [5, 1], pads = [1, 0, 1, 0]", "only padding"),
        ("kernel_shape = [2, 2], storage_order = 1", "column-major"),
    ],
)
def test_disputed_pooling_is_kept_with_its_reason(settings, reason, tmp_path):
    model = parse(
        f"""g (float[1, 2, 4, 5] x) => (float[?, ?, ?, ?] y, int64[?, ?, ?, ?] i) {{
            y, i = MaxPool<{settings}>(x)
        }}"""
    )
    written, report = convert_and_compare(model, tmp_path, {"x": X})
    assert op_types(written) == ["MaxPool"] and reason in report.kept[0]


def test_nodes_out_of_order(tmp_path):
    model = parse(f"{HEAD} {{ y = {CORNER}(z) z = Neg(x) }}")
    convert_and_compare(model, tmp_path, {"x": X}, portable=True)


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (7, "z = Upsample<scales = [1.0, 1.0, 1.5, 2.5]>(x)"),
        (9, 'z = Upsample<mode = "linear">(x, larger)'),
        (9, "z = Pad<pads = [0, 0, 1, 2, 0, 0, 1, 0], value = 3.0>(x)"),
        (9, "z = Clip<min = -1.0>(x)"),
        (9, "z = Slice<starts = [1], ends = [4], axes = [3]>(x)"),
        (9, "z, i = TopK<k = 3>(x)"),
        (10, "z = Resize(x, larger)"),
        (10, "z = Resize(x, smaller)"),
        (10, 'z = Resize<mode = "linear">(x, smaller)'),
        (11, "z = Softmax(x)"),
        (11, "z = LogSoftmax<axis = 2>(x)"),
        (11, "z = Hardmax(x)"),
        (11, "z = Hardmax<axis = -2>(x)"),
        (11, "a, z = Split<axis = 3, split = [1, 4]>(x)"),
        (11, "a = ReduceSum<axes = [1], keepdims = 0>(x) z = Unsqueeze<axes = [0]>(a)"),
        (11, "z = Dropout<ratio = 0.5>(x)"),
        (11, "z = RoiAlign<output_height = 2, output_width = 3>(x, box, image)"),
        (13, "a = ReduceMean<axes = [1]>(x) b = ReduceMean<axes = [2]>(x) z = Add(a, b)"),
        (13, "a = GreaterOrEqual(x, x) b = Cast<to = 1>(a) z = Mul(x, b)"),
        (13, "z = BatchNormalization(x, two, two, two, two)"),
    ],
)
def test_upgrading_the_opset_keeps_results(opset, text, tmp_path):
    weights = {
        "larger": np.float32([1, 1, 1.5, 2.5]),
        "smaller": np.float32([1, 1, 0.75, 0.7]),
        "box": np.float32([[0.5, 1, 3, 3]]),
        "image": np.int64([0]),
        "two": np.float32([1, 2]),
    }
    used = {name: array for name, array in weights.items() if name in text}
    model = parse(f"{HEAD} {{ {text} y = {CORNER}(z) }}", opset, **used)
    convert_and_compare(model, tmp_path, {"x": X}, portable=True)


@pytest.mark.parametrize("portable", [False, True])
def test_names_and_notes_survive(portable, tmp_path):
    model = parse(
        f"""g (float[batch, 2, height, width] x) => (float[batch, 2, rows, columns] y) {{
            val_0 = Softmax(x)
            val_1 = {UP}(val_0, w)
            y = {CORNER}(val_1)
        }}""",
        opset=11,
        w=W,
    )
    graph = model.graph
    model.producer_name, model.model_version, model.domain = "un auteur", 7, "example"
    for at, part in enumerate(
        [model, graph, *graph.input, *graph.output, *graph.node, *graph.initializer]
    ):
        part.doc_string = f"note {at}"
        part.metadata_props.add(key="clé", value=str(at))
    written, _ = convert_and_compare(model, tmp_path, {"x": X}, portable=portable)
    for field in ("producer_name", "model_version", "domain", "doc_string", "metadata_props"):
        assert getattr(written, field) == getattr(model, field)
    for field in ("name", "input", "output", "initializer", "doc_string", "metadata_props"):
        assert getattr(written.graph, field) == getattr(graph, field)
    assert {node.doc_string for node in graph.node} <= {
        node.doc_string for node in written.graph.node
    }


def test_sparse_weights(tmp_path):
    model = parse(f"{HEAD} {{ y = {UP}(x, w) }}")
    values, places = numpy_helper.from_array(np.float32([2, 3]), "w"), np.int64([1, 6])
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(places), W.shape)
    )
    assert op_types(convert_and_compare(model, tmp_path, {"x": X})[0]) == ["Deconv"]


def test_output_of_a_map_type(tmp_path):
    model = parse(
        f"""g (float[1, 2, 4, 5] x) => (seq(map(int64, float)) scores) {{
            up = {UP}(x, w)
            pooled = GlobalMaxPool(up)
            flat = Flatten(pooled)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(flat)
        }}""",
        w=W,
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    written, report = convert_and_compare(model, tmp_path)
    assert written.graph.output == model.graph.output
    assert report.plugin_nodes == {"Deconv": 1} and not report.foreign_nodes
    (got,), (wanted,) = (run(tmp_path / name, x=X)[0] for name in ("target.onnx", "source.onnx"))
    assert got == pytest.approx(wanted)


def test_function_with_a_subgraph_called_twice(tmp_path):
    model = parse(
        f"""g (float[1, 2, 4, 5] x, bool flag) => (float[?, ?, ?, ?] y) {{
            out = local.F<top = float {{6}}>(x, w, flag)
            y = local.F<top = float {{2}}>(out, w, flag)
        }}
        <domain: "local", opset_import: ["": 18]> F <top> (a, weight, c) => (b) {{
            high = Constant<value: tensor = @top>()
            b = If(c) <then_branch = t () => (float[?, ?, ?, ?] out) <float low = {{0}}> {{
                           sums = {UP}(a, weight)
                           out = Clip(sums, low, high)
                       }},
                       else_branch = e () => (float[?, ?, ?, ?] out) {{ out = Neg(a) }}>
        }}""",
        w=W,
    )
    feeds = [{"flag": np.array(flag), "x": X} for flag in (True, False)]
    assert convert_and_compare(model, tmp_path, *feeds)[1].plugin_nodes == {"Deconv": 2}


def test_old_file_that_lists_its_weights_as_inputs(tmp_path):
    model = parse(
        f"""g (float[1, 2, 4, 5] x, float[2, 1, 2, 2] w) => (float[?, ?, ?, ?] y) {{
            sums = {UP}(x, w)
            y = Clip<min = 0.0, max = 6.0>(sums)
        }}""",
        opset=8,
        ir_version=3,
        w=W,
    )
    model.opset_import[0].domain = "ai.onnx"
    written, _ = convert_and_compare(model, tmp_path, {"x": X})
    assert op_types(written) == ["Deconv"]
    convert_and_compare(written, tmp_path, {"x": X}, portable=True)


def test_foreign_nodes_are_listed(tmp_path):
    model = parse(
        f"""{HEAD} {{
            a = mmcv.MMCVRotatedAlign(x)
            b = mmcv.MMCVRotatedAlign(a)
            c = local.Wrapper(b)
            d, i = MaxPool<kernel_shape = [1, 1]>(c)
            y = Gather(d, i)
        }}
        <domain: "local", opset_import: ["": 18]> Wrapper (a) => (b) {{ b = EfficientNMS_TRT(a) }}"""
    )
    onnx.save(model, tmp_path / "source.onnx")
    report = trt_plugins.convert(tmp_path / "source.onnx", tmp_path / "target.onnx")
    assert report.foreign_nodes == {"mmcv::MMCVRotatedAlign": 2, "ai.onnx::EfficientNMS_TRT": 1}
    assert "2 mmcv::MMCVRotatedAlign, 1 ai.onnx::EfficientNMS_TRT" in str(report)
    assert report.kept == ["MaxPool 'd': the file does not give its type"]


@pytest.mark.parametrize("place", ["graph", "branch", "function"])
def test_misspelt_attribute_is_refused_everywhere(place, tmp_path):
    node = "trt_plugins.PoolND<kernel_shape = [2, 2], zzz = [2, 2]>(x)"
    branch = f"b () => (float[?, ?, ?, ?] z) {{ z = {node} }}"
    text = {
        "graph": f"{HEAD} {{ y = {node} }}",
        "branch": f"{HEAD} <bool c = {{1}}> {{ y = If(c) <then_branch = {branch}, else_branch = {branch}> }}",
        "function": f"""{HEAD} {{ y = local.F(x) }}
            <domain: "local", opset_import: ["trt_plugins": 1]> F (x) => (z) {{ z = {node} }}""",
    }[place]
    onnx.save(parse(text), path := tmp_path / "source.onnx")
    for call in (
        lambda: trt_plugins.ort_session(path),
        lambda: trt_plugins.ort_session(path.read_bytes()),
        lambda: trt_plugins.convert(path, tmp_path / "target"),
        lambda: trt_plugins.build_engine(path, tmp_path / "target"),
    ):
        with pytest.raises(PluginError, match="no attribute named 'zzz'"):
            call()


FLOW_STEP = """g (float16[n, 8, h, w] a, float16[n, 8, h, w] b) => (float16[n, 3, h, w] y{outputs})
    <float count = {{8}}> {{
    means = trt_plugins.Correlation<shifts = [3, 3]>(a, b)
    wide = Cast<to = 1>(means)
    sums = Mul(wide, count)
    scaled = Div(sums, count)
    active = LeakyRelu<alpha = 0.125>(scaled)
    cost = Cast<to = 10>(active)
    first = Concat<axis = 1>(a, cost, b)
    more = Conv(first, near)
    second = Concat<axis = 1>(more, first)
    y = Conv(second, far)
}}"""


@pytest.mark.parametrize(("outputs", "multiple"), [("", 8), (", float16[n, 25, h, w] first", None)])
def test_channels_last_file_is_padded_settled_and_can_go_back(outputs, multiple, tmp_path):
    def half(*shape):
        return random(*shape, dtype=np.float16) / 8

    text = FLOW_STEP.format(outputs=outputs)
    model = parse(text, near=half(8, 25, 1, 1), far=half(3, 33, 1, 1))
    feed = {"a": half(2, 8, 5, 6), "b": half(2, 8, 5, 6)[::-1].copy()}
    moved, report = convert_and_compare(model, tmp_path, feed, channels_last=True)
    assert report.fused == ["Correlation 'means' with Cast, Mul, Div, LeakyRelu, Cast"]
    (ours,) = (node for node in moved.graph.node if node.domain)
    given = {entry.name: onnx.helper.get_attribute_value(entry) for entry in ours.attribute}
    assert (given["channels_last"], given["plugin_version"]) == (1, b"2")
    assert (given.get("channel_multiple"), given.get("output_scale")) == (multiple, None)
    again, _ = convert_and_compare(moved, tmp_path, feed, channels_last=True)
    assert again.graph.value_info == moved.graph.value_info
    assert [node.input for node in again.graph.node] == [node.input for node in moved.graph.node]

    back, _ = convert_and_compare(moved, tmp_path, feed, portable=True)
    orders = [list(n.attribute[0].ints) for n in back.graph.node if n.op_type == "Transpose"]
    assert [0, 2, 3, 1] not in orders and [0, 3, 1, 2] not in orders
    with pytest.raises(PluginError, match="exclude each other"):
        convert_and_compare(model, tmp_path, portable=True, channels_last=True)


@pytest.mark.parametrize(
    ("cropped", "finer", "is_fused"),
    [
        ("n, 4, a, b", "n, 4, a, b", True),
        ("n, 4, a, b", "n, 4, c, b", False),
        ("n, 4, ?, ?", "n, 4, ?, ?", False),
    ],
)
def test_carafe_takes_a_dynamic_add_only_if_it_cannot_broadcast(cropped, finer, is_fused, tmp_path):
    text = f"""g (float[n, 4, h, w] x, float[n, 9, p, q] masks, float[{finer}] finer, int64[2] ends)
        => (float[n, 4, ?, ?] y)
        <float[n, 4, p, q] up, float[{cropped}] crop, int64[2] starts = {{0, 0}}, int64[2] axes = {{2, 3}}> {{
        up = trt_plugins.Carafe<kernel_size = 3, scale = 2>(x, masks)
        crop = Slice(up, starts, ends, axes)
        y = Add(finer, crop)
    }}"""
    shapes = {"x": (1, 4, 3, 3), "masks": (1, 9, 6, 6), "finer": (1, 4, 5 if is_fused else 1, 6)}
    feed = {name: random(*shape) for name, shape in shapes.items()}
    feed["ends"] = np.array([5, 6])
    converted, _ = convert_and_compare(parse(text), tmp_path, feed)
    assert len(converted.graph.node) == (1 if is_fused else 3)
