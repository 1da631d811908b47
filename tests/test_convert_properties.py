"""Random nodes in random surroundings: `convert` never changes what ONNX Runtime computes."""

import collections
import functools
import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import onnx_files

import trt_plugins

PADDINGS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Draw:
    """One seeded case: nodes from the inputs in `feed` to `outputs`."""

    def __init__(self, seed, opsets):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(opsets)
        self.rank = self.pick([1, 2, 2, 3])
        self.dtype = self.pick([np.float32] * 6 + [np.float16, np.float64])
        self.feed, self.nodes, self.outputs = {}, [], {}
        self.share_of_inputs, self.share_of_dynamic = 0.3, 0.5

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, least, most, count=None):
        return self.rng.integers(least, most + 1, count or self.rank).tolist()

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.rng.random() < 0.5}

    def data(self, *shape):
        return (4 * self.rng.standard_normal(shape)).astype(self.dtype)

    def features(self, channels, least=1):
        self.feed["x"] = self.data(self.pick([1, 2]), channels, *self.ints(least, least + 8))
        self.outputs["y"] = self.dtype
        return self.feed["x"]

    def operand(self, name, array):
        """As an input or as a constant."""
        if self.rng.random() < self.share_of_inputs:
            self.feed[name] = array
        else:
            self.add("Constant", [], [name], value=numpy_helper.from_array(array))
        return name

    def add(self, op_type, inputs, outputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))

    def window(self, least_pad=0):
        given = self.some(strides=self.ints(1, 4), dilations=self.ints(1, self.pick([1, 3])))
        if (padding := self.pick(PADDINGS)) != "NOTSET":
            return given | {"auto_pad": padding}
        return given | self.some(pads=self.ints(least_pad, 2, 2 * self.rank))

    def boxes(self, x):
        count = self.pick([0, 1, 5, 5])
        corners = self.rng.integers(-8, 30, (count, 4)) / self.pick([1, 2, 3.7])
        return np.hstack([self.rng.integers(len(x), size=(count, 1)), corners]).astype(np.float32)


def max_pool(draw):
    draw.dtype = draw.pick([np.float32] * 8 + [draw.dtype] * 4 + [np.int8, np.uint8])
    given = draw.window() | draw.some(ceil_mode=1, storage_order=draw.pick([0, 0, 0, 1]))
    kernel, pads = draw.ints(1, 4), np.reshape(given.get("pads", [0, 0]), (2, -1)).sum(0)
    # ONNX defines no result for an input that is smaller than the window.
    least = max((np.array(kernel) - 1) * given.get("dilations", 1) + 1 - pads)
    draw.features(2, 1 if "SAME" in given.get("auto_pad", "") else max(least, 1))
    draw.add("MaxPool", ["x"], ["y", "i"], kernel_shape=kernel, **given)
    draw.outputs["i"] = np.int64


def max_unpool(draw):
    x, kernel = draw.features(2), draw.ints(1, 3)
    given = draw.some(strides=draw.ints(1, 3), pads=draw.ints(0, 1, 2 * draw.rank))
    strides, pads = given.get("strides", 1), np.array(given.get("pads", [0] * 2 * draw.rank))
    sizes = (np.array(x.shape[2:]) - 1) * strides + kernel - pads.reshape(2, -1).sum(0)
    shape, inputs = np.array([*x.shape[:2], *sizes]), ["x", "i", *draw.pick([[], [""]])]
    if draw.rng.random() < 0.5:
        shape[2:] += draw.ints(0, 2)
        inputs[2:] = [draw.operand("shape", shape)]
    draw.feed["i"] = draw.rng.integers(max(shape.prod(), 1), size=x.shape)
    draw.add("MaxUnpool", inputs, ["y"], kernel_shape=kernel, **given)


def max_roi_pool(draw):
    draw.rank, draw.dtype = 2, np.float32
    draw.feed["boxes"] = draw.boxes(draw.features(2))
    given = draw.some(spatial_scale=draw.pick([0.25, 0.3, 2.0]))
    draw.add("MaxRoiPool", ["x", "boxes"], ["y"], pooled_shape=draw.ints(1, 7), **given)


def transposed_operands(draw, least_pad=0):
    groups, width, kernel = draw.pick([1, 2, 3]), draw.pick([1, 1, 2]), draw.ints(1, 4)
    x = draw.features(groups * width)
    inputs = ["x", draw.operand("w", draw.data(groups * width, width, *kernel))]
    if draw.rng.random() < 0.5:
        inputs.append(draw.operand("b", draw.data(groups * width)))
    given = draw.window(least_pad) | draw.some(output_padding=draw.ints(0, 1), kernel_shape=kernel)
    if draw.rng.random() < 0.4:
        sizes = (np.array(x.shape[2:]) - 1) * given.get("strides", 1) + kernel
        given["output_shape"] = np.maximum(sizes + draw.ints(-2, 3), 1).tolist()
    return inputs, given | {"group": groups}


def conv_transpose(draw):
    inputs, given = transposed_operands(draw)
    draw.add("ConvTranspose", [*inputs, ""][:3], ["sums"], **given)
    follower, bounds = draw.pick(["Identity", "Relu", "Clip"]), []
    if follower == "Clip":
        limits = {"low": draw.pick([0, 0, -1]), "high": draw.pick([6, 6, 1])}
        bounds = [draw.operand(name, np.array(x, draw.dtype)) for name, x in limits.items()]
        bounds = draw.pick([bounds, bounds, bounds[:1], ["", bounds[1]]])
    draw.add(follower, ["sums", *bounds], ["y"])
    draw.outputs |= draw.pick([{}, {}, {"sums": draw.dtype}])


def our_deconv(draw):
    inputs, given = transposed_operands(draw, least_pad=-2)
    given |= draw.some(activation=draw.pick(["relu", "relu6"]), output_padding=draw.ints(0, 4))
    given |= draw.some(negative_slope=draw.pick([0.0, 0.1, 3.0]))
    draw.add("Deconv", inputs, ["y"], domain="trt_plugins", **given)


def our_conv(draw):
    draw.rank = draw.pick([1, 2, 3, 4])
    groups, kernel = draw.pick([1, 2]), draw.ints(1, 3)
    draw.features(2 * groups)
    weight = draw.data(3 * groups, 2, *kernel)
    draw.add("Constant", [], ["w"], value=numpy_helper.from_array(weight))
    given = draw.window(-1) | draw.some(
        centered=draw.ints(0, 1), activation="relu6", negative_slope=0.2
    )
    draw.add("ConvND", ["x", "w"], ["y"], domain="trt_plugins", group=groups, **given)


def our_pool(draw):
    draw.features(2)
    given = draw.window(-1) | draw.some(ceil_mode=1, keep_outside_window=1)
    given |= draw.pick([{}, {}, {"centered": draw.ints(0, 1)}])
    if draw.rng.random() < 0.5:
        given |= draw.some(count_include_pad=1, divisor=draw.pick([0, 3])) | {"mode": "average"}
    else:
        given |= draw.some(index_scope="tensor") | {"with_indices": 1}
        draw.outputs["i"] = np.int64
    outputs = list(draw.outputs)
    draw.add("PoolND", ["x"], outputs, domain="trt_plugins", kernel_shape=draw.ints(1, 4), **given)


def our_unpool(draw):
    max_unpool(draw)
    node = draw.nodes[-1]
    node.op_type, node.domain = "UnpoolND", "trt_plugins"
    node.attribute.append(helper.make_attribute("index_scope", draw.pick(["plane", "tensor"])))
    like = draw.data(1, 1, *draw.ints(1, 9))
    draw.feed["like"] = like
    node.input[2:] = draw.pick([[], ["like"]])


def our_roi_pool(draw):
    draw.rank, convention = 2, draw.pick(["torchvision", "mmcv", "cntk_relative"])
    boxes = draw.feed["boxes"] = draw.boxes(draw.features(2))
    if convention == "cntk_relative":
        boxes[:, 1:] /= 20
    given = draw.some(spatial_scale=draw.pick([0.25, 0.3, 2.0])) | {"convention": convention}
    given["pooled_shape"] = draw.ints(1, 7)
    draw.add("RoiMaxPool", ["x", "boxes"], ["y"], domain="trt_plugins", **given)


def our_correlation(draw):
    draw.rank = 2
    draw.feed["b"] = draw.data(*draw.features(4).shape)
    given = draw.some(
        first_shift=draw.ints(-4, 4),
        shift_step=[draw.pick([-2, -1, 1, 3]) for _ in "yx"],
        kernel_shape=draw.ints(1, 3),
        strides=draw.ints(1, 3),
        dilations=draw.ints(1, 2),
        pads=draw.ints(-1, 3, 4),
        group=2,
        metric="absolute_difference",
        reduction="sum",
        output_scale=0.3,
        negative_slope=0.1,
        channel_multiple=draw.pick([3, 8]),
    )
    draw.add(
        "Correlation", ["x", "b"], ["y"], domain="trt_plugins", shifts=draw.ints(1, 3), **given
    )


def our_carafe(draw):
    draw.rank, size, groups, scale = (
        2,
        draw.pick([1, 3, 5]),
        draw.pick([1, 2]),
        draw.pick([1, 2, 3]),
    )
    batch, _, height, width = draw.features(4).shape
    taps, large, from_logits = groups * size**2, (height * scale, width * scale), draw.pick([0, 1])
    shape = (taps * scale**2, height, width) if from_logits else (taps, *large)
    draw.feed["masks"] = draw.data(batch, *shape)
    if draw.rng.random() < 0.5:
        draw.feed["residual"] = draw.data(
            batch, 4, *np.maximum(np.subtract(large, draw.ints(0, 2)), 1)
        )
    given = {"kernel_size": size, "group": groups, "scale": scale, "from_logits": from_logits}
    draw.add("Carafe", list(draw.feed), ["y"], domain="trt_plugins", **given)


def our_lookup(draw):
    draw.rank, radius = 2, draw.ints(0, 2, 2)
    batch, _, height, width = draw.features(3).shape
    draw.feed["coords"] = 3 + draw.data(batch, 2, height, width).astype(np.float32)
    for level in range(draw.pick([1, 2, 3])):
        draw.feed[f"level{level}"] = draw.data(batch, 3, *draw.ints(1, 9))
    draw.add("CorrLookup", list(draw.feed), ["y"], domain="trt_plugins", radius=radius)


def in_either_layout(make, draw):
    make(draw)
    node = draw.nodes[-1]
    op = trt_plugins.native.op_table()[node.op_type]
    if draw.rng.random() < 0.3:
        node.attribute.append(helper.make_attribute("channels_last", 1))
        for at, name in enumerate(node.input):
            if op.input(at).follows_layout:
                draw.feed[name] = np.ascontiguousarray(np.moveaxis(draw.feed[name], 1, -1))
    node.attribute.append(helper.make_attribute("plugin_version", str(op.version)))


def our_corner_pool(draw):
    draw.rank = 2
    draw.features(2)
    mode = draw.pick(["top", "bottom", "left", "right"])
    draw.add("CornerPool", ["x"], ["y"], domain="trt_plugins", mode=mode)


def followed(draw, op_type, *others, first=True, **attributes):
    """Adds a node after the last result. Now and then that result is also an output."""
    last = draw.last
    draw.last = f"after{len(draw.nodes)}"
    draw.add(op_type, [last, *others] if first else [*others, last], [draw.last], **attributes)
    if draw.rng.random() < 0.1:
        draw.outputs[last] = draw.last_type
    draw.last_type = (
        helper.tensor_dtype_to_np_dtype(attributes["to"]) if "to" in attributes else draw.last_type
    )


def with_neighbours(make, extend, draw):
    draw.dtype = draw.pick([np.float32, np.float32, np.float16])
    draw.share_of_inputs = draw.share_of_dynamic = 0.1
    make(draw)
    draw.nodes[-1].attribute.append(helper.make_attribute("plugin_version", "2"))
    draw.last = draw.nodes[-1].output[0] = "ours"
    draw.last_type = draw.dtype
    extend(draw)
    draw.nodes[-1].output[0] = "y"
    draw.outputs["y"] = draw.last_type


def crop_and_add(draw):
    if "residual" in draw.feed and draw.rng.random() < 0.8:
        del draw.feed["residual"], draw.nodes[-1].input[2]
    scale = next(entry.i for entry in draw.nodes[-1].attribute if entry.name == "scale")
    whole = draw.feed.get("residual", draw.feed["x"].repeat(scale, 2).repeat(scale, 3))
    shape = list(whole.shape)
    for at, axis in enumerate(draw.pick([[], [], [2], [3, 2], [-1, -2], [1]])):
        start, step = draw.pick([0] * 9 + [1]), draw.pick([1] * 7 + [2])
        end = shape[axis] - draw.pick([0, 1])
        bounds = {"start": start, "end": end, "axis": axis, "step": step}
        followed(
            draw,
            "Slice",
            *(draw.operand(f"{name}{at}", np.array([x])) for name, x in bounds.items()),
        )
        shape[axis] = len(range(start, end, step))
    shape = [size if draw.rng.random() < 0.95 else 1 for size in shape]
    other = draw.operand("other", draw.data(*draw.pick([shape] * 14 + [shape[1:], [2, *shape]])))
    followed(draw, draw.pick(["Add"] * 9 + ["Sub"]), other, first=draw.pick([True, False]))


def scales_and_slopes(draw):
    widens = draw.rng.random() < 0.5
    if widens:
        followed(draw, "Cast", to=onnx.TensorProto.FLOAT)
    for at in range(draw.pick([1, 2, 3, 4])):
        kind = draw.pick(["Mul", "Div", "LeakyRelu", "Flatten"])
        if kind in ("Mul", "Div"):
            shape = draw.pick([[], [], [1], [1, 1, 1, 1], [1] * 5])
            factor = np.full(shape, draw.pick([0.25, 3, 3, -2]), draw.last_type)
            first = kind == "Div" or draw.pick([True, False])
            followed(draw, kind, draw.operand(f"factor{at}", factor), first=first)
        else:
            slope = draw.some(alpha=draw.pick([0.1, 0.0, 2.0, -0.5]))
            followed(draw, kind, **(slope if kind == "LeakyRelu" else {}))
    if widens and draw.rng.random() < 0.8:
        followed(draw, "Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(draw.dtype)))


def norm_and_activations(draw):
    channels, given = draw.feed["x"].shape[1], draw.nodes[-1].attribute
    for entry in [entry for entry in given if entry.name in ("activation", "negative_slope")]:
        if draw.rng.random() < 0.7:
            given.remove(entry)
    for at in range(draw.pick([1, 2, 3])):
        kind = draw.pick(["BatchNormalization"] * (1 if at else 4) + ["Relu", "LeakyRelu"])
        if kind == "BatchNormalization":
            arrays = [*draw.data(3, channels), 1 + abs(draw.data(channels))]
            names = [draw.operand(f"norm{at}_{place}", x) for place, x in enumerate(arrays)]
            followed(draw, kind, *names, **draw.some(epsilon=0.5))
        else:
            followed(draw, kind, **(draw.some(alpha=0.2) if kind == "LeakyRelu" else {}))


def described(name, dtype, shape=None):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def model_of(draw):
    """Puts the drawn nodes in the main graph, both branches of an If, a Loop or nested functions."""
    imports = [
        helper.make_opsetid(*entry)
        for entry in (("", draw.opset), ("trt_plugins", 1), ("local", 1))
    ]
    outputs = [described(name, dtype) for name, dtype in draw.outputs.items()]
    names, results = list(draw.feed), [f"result_{name}" for name in draw.outputs]
    nodes, functions, place = draw.nodes, [], draw.pick(["main", "main", "If", "Loop", "function"])
    true = helper.make_node("Constant", [], ["true"], value=numpy_helper.from_array(np.array(True)))
    if place == "If":
        branch = helper.make_graph(nodes, "branch", [], outputs)
        nodes = [
            true,
            helper.make_node("If", ["true"], results, then_branch=branch, else_branch=branch),
        ]
    elif place == "Loop":
        steps = helper.make_node(
            "Constant", [], ["steps"], value=numpy_helper.from_array(np.array(2))
        )
        body = helper.make_graph(
            [*nodes, helper.make_node("Identity", ["going"], ["again"])],
            "body",
            [described("step", np.int64, []), described("going", bool, [])],
            [described("again", bool, []), *outputs],
        )
        nodes = [true, steps, helper.make_node("Loop", ["steps", "true"], results, body=body)]
    elif place == "function":
        passed = next(node for node in nodes if node.op_type != "Constant").attribute
        values = {entry.name: helper.get_attribute_value(entry) for entry in passed}
        references = [
            onnx.AttributeProto(name=entry.name, ref_attr_name=entry.name, type=entry.type)
            for entry in passed
        ]
        del passed[:]
        passed.extend(references)
        call = helper.make_node("Inner", names, list(draw.outputs), domain="local")
        call.attribute.extend(references)
        functions = [
            helper.make_function(
                "local", name, names, list(draw.outputs), body, imports, list(values)
            )
            for name, body in (("Inner", nodes), ("Outer", [call]))
        ]
        nodes = [helper.make_node("Outer", names, results, domain="local", **values)]
    if place != "main":
        outputs = list(map(described, results, draw.outputs.values()))
    inputs = [
        described(
            name, x.dtype, [None] * x.ndim if draw.rng.random() < draw.share_of_dynamic else x.shape
        )
        for name, x in draw.feed.items()
    ]
    graph = helper.make_graph(nodes, "g", inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)


def runnable_cases(make, count, opsets, path):
    """Saves each case that ONNX Runtime accepts, and gives its feed, outputs and description."""
    for seed in itertools.count():
        assert seed < 30 * count, "nearly no case runs"
        make(draw := Draw(seed, opsets))
        onnx.save(model := model_of(draw), path)
        try:
            expected = onnx_files.run(path, **draw.feed)
        except Exception:
            continue
        shapes = {name: x.shape for name, x in draw.feed.items()}
        yield draw.feed, expected, f"seed {seed}, {shapes}\n{onnx.printer.to_text(model)}"


@pytest.fixture
def count(request):
    return request.config.getoption("--fuzz") // 3


@pytest.mark.parametrize("make", [max_pool, max_unpool, max_roi_pool, conv_transpose])
def test_standard_nodes_keep_their_results(make, count, tmp_path):
    source, ours, back = (tmp_path / name for name in ("source.onnx", "ours.onnx", "back.onnx"))
    cases, taken = runnable_cases(make, count, [11, 13, 17, 19, 22], source), collections.Counter()
    for feed, expected, note in itertools.islice(cases, count):
        report = trt_plugins.convert(source, ours, deconv="always")
        assert report.replaced or report.kept, note
        taken[bool(report.plugin_nodes)] += 1
        onnx_files.assert_same(onnx_files.run(ours, **feed), expected, note)
        trt_plugins.convert(ours, back, portable=True)
        onnx_files.assert_same(onnx_files.run(back, **feed), expected, note)
    assert taken[True] > count / 4


@pytest.mark.parametrize(
    "make",
    [
        our_deconv,
        our_conv,
        our_pool,
        our_unpool,
        our_roi_pool,
        our_correlation,
        our_corner_pool,
        our_carafe,
        our_lookup,
    ],
)
def test_portable_and_channels_last_forms_agree_with_our_nodes(make, count, tmp_path):
    source, target = tmp_path / "source.onnx", tmp_path / "target.onnx"
    cases = runnable_cases(
        functools.partial(in_either_layout, make), count, [13, 18, 21, 22, 23], source
    )
    for feed, expected, note in itertools.islice(cases, count // 2):
        assert not trt_plugins.convert(source, target, portable=True).plugin_nodes
        onnx_files.assert_same(onnx_files.run(target, **feed), expected, note)
        trt_plugins.convert(source, target, channels_last=True)
        onnx_files.assert_same(onnx_files.run(target, **feed), expected, note)


@pytest.mark.parametrize(
    ("make", "extend"),
    [
        (our_carafe, crop_and_add),
        (our_correlation, scales_and_slopes),
        (our_deconv, norm_and_activations),
    ],
)
def test_fusions_keep_the_results(make, extend, count, tmp_path):
    source, target, fused = tmp_path / "source.onnx", tmp_path / "target.onnx", 0
    cases = runnable_cases(
        functools.partial(with_neighbours, make, extend), count, [15, 18, 22], source
    )
    for feed, expected, note in itertools.islice(cases, count):
        fused += bool(trt_plugins.convert(source, target).fused)
        onnx_files.assert_same(onnx_files.run(target, **feed), expected, note)
        assert not trt_plugins.convert(target, target, channels_last=True).fused, note
        onnx_files.assert_same(onnx_files.run(target, **feed), expected, note)
    assert count / 5 < fused < count
