"""Lookups in stored volumes are found in the graph, and what only looks like one is left."""

import functools

import onnx
import pytest
import torch
from support import hosts
from support.compare import assert_matches
from support.spellings import Pair
from torch.nn import functional

import trt_plugins

FREE = torch.export.Dim.DYNAMIC
SIZES = (2, 8, 12), (1, 11, 9), (3, 9, 21)


def window(rows=5, columns=5, indexing="ij"):
    """`[1, columns, rows, 2]` as (x, y), or with the y offset slow."""
    x, y = (torch.linspace(-(side // 2), side // 2, side) for side in (columns, rows))
    return torch.stack(torch.meshgrid(x, y, indexing=indexing), -1)[None]


def by_corners(volume, points, shrink=1, **options):
    x, y = points.split(1, -1)
    height, width = volume.shape[2:]
    grid = torch.cat([2 * x / (width - shrink) - 1, 2 * y / (height - shrink) - 1], -1)
    return functional.grid_sample(volume, grid, align_corners=True, **options)


def by_centres(volume, points):
    x, y = (
        (points[..., 0] + 0.5) * (2 / volume.shape[3]),
        (2 * points[..., 1] + 1) / volume.shape[2],
    )
    return functional.grid_sample(volume, torch.stack([x, y], -1) - 1, align_corners=False)


def along_row(volume, x):
    grid = torch.cat([2 * x / (volume.shape[3] - 1) - 1, torch.zeros_like(x)], -1)
    return functional.grid_sample(volume, grid, align_corners=True)


def all_pairs(a, b, channels=1):
    batch, _, height, width = a.shape
    parts = [x.reshape(batch, channels, -1, height * width) for x in (a, b)]
    volume = torch.einsum("ngcp,ngcq->npgq", *parts)
    return volume.reshape(batch * height * width, channels, height, width)


def positions(a):
    """Some of them lie outside the map."""
    return 4 + 4 * a[:, :2]


def pixel_grid(a):
    batch, _, height, width = a.shape
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows]).float().repeat(batch, 1, 1, 1)


def flow(a, b, sample=by_corners, points=None, start=positions, scales=(1, 2), channels=1):
    batch, _, height, width = a.shape
    volume, planes = all_pairs(a, b, channels), []
    coords = start(a).permute(0, 2, 3, 1)
    for scale in scales:
        centres = coords.reshape(batch * height * width, 1, 1, 2) / scale
        sampled = sample(volume, points(centres) if points else centres + window())
        planes.append(sampled.view(batch, height, width, -1))
        volume = functional.avg_pool2d(volume, 2)
    return torch.cat(planes, -1).permute(0, 3, 1, 2)


def geometry(a, b):
    """As in IGEV: a volume of several channels by disparity, beside all pairs of a row."""
    batch, channels, height, width = a.shape
    pixels, steps = batch * height * width, torch.arange(-2.0, 3).view(1, 1, 5, 1)
    filtered = (
        torch.cat([a, b, a * b], 1).permute(0, 2, 3, 1).reshape(pixels, 2, 1, 3 * channels // 2)
    )
    pairs = torch.einsum("nchw,nchx->nhwx", a, b).reshape(pixels, 1, 1, width)
    disparity, x = (t[:, :1].reshape(pixels, 1, 1, 1) for t in (positions(a), pixel_grid(a)))
    planes = []
    for scale in (1, 2):
        planes.append(along_row(filtered, steps + disparity / scale))
        planes.append(along_row(pairs, x / scale - disparity / scale + steps))
        filtered, pairs = (functional.avg_pool2d(t, (1, 2)) for t in (filtered, pairs))
    planes = [plane.view(batch, height, width, -1) for plane in planes]
    return torch.cat(planes, -1).permute(0, 3, 1, 2)


def down_columns(a, b):
    batch, _, height, width = a.shape
    volume = torch.einsum("nchw,ncyw->nhwy", a, b).reshape(-1, 1, height, 1)
    y = positions(a).permute(0, 2, 3, 1).reshape(-1, 1, 1, 2)[..., 1:] + window(5, 1)[..., 1:]
    grid = torch.cat([torch.zeros_like(y), 2 * y / (height - 1) - 1], -1)
    sampled = functional.grid_sample(volume, grid, align_corners=True)
    return sampled.view(batch, height, width, 1, 5).permute(0, 3, 4, 1, 2)


def beside_other_channels(a, b):
    batch, _, height, width = a.shape
    centres = positions(a).permute(0, 2, 3, 1).reshape(batch * height * width, 1, 1, 2)
    sampled = by_corners(all_pairs(a, b), centres + window()).view(batch, height, width, 25)
    return torch.cat([b.permute(0, 2, 3, 1), sampled], 3).permute(0, 3, 1, 2)


def spelled(**options):
    return functools.partial(flow, **options)


def offset_by(offsets):
    return spelled(points=lambda centres: centres + offsets)


# Each with the number of nodes that it becomes.
SPELLINGS = {
    "raft": (flow, 1),
    "half-pixel centres": (spelled(sample=by_centres), 1),
    "channels": (spelled(channels=2), 1),
    "from no motion": (spelled(start=pixel_grid), 1),
    "oblong": (offset_by(window(3, 7)), 1),
    "one column": (offset_by(window(5, 1)), 1),
    "flat window": (offset_by(window(3, 5).reshape(1, 15, 1, 2)), 1),
    "repeated offsets": (spelled(points=lambda c: c + window().repeat(c.shape[0], 1, 1, 1)), 1),
    "dilated by ones": (spelled(points=lambda c: c + window() * torch.ones_like(c[..., :1])), 1),
    "y slow": (offset_by(window(3, 5, "xy")), 2),
    "y slow from no motion": (
        spelled(start=pixel_grid, points=lambda c: c + window(3, 5, "xy")),
        2,
    ),
    "off centre": (offset_by(window() + torch.tensor([2, -0.25])), 2),
    "two sources": (spelled(points=lambda c: c + window() - c.sin()), 2),
    "swapped axes": (spelled(points=lambda centres: centres.flip(3) + window()), 2),
    "levels that do not halve": (spelled(scales=(1, 3)), 2),
    "geometry": (geometry, 4),
    "down columns": (down_columns, 1),
    "beside other channels": (beside_other_channels, 1),
}


def bent():
    offsets = window().clone()
    offsets[0, 3, 1, 0] += 1
    return offsets


# Each with the reason in its line of the report.
LOOKALIKES = {
    "border": (spelled(sample=functools.partial(by_corners, padding_mode="border")), "padding"),
    "nearest": (spelled(sample=functools.partial(by_corners, mode="nearest")), "mode is nearest"),
    "other size": (spelled(sample=functools.partial(by_corners, shrink=0)), "normalised|offsets"),
    "dilated": (offset_by(2 * window()), "offsets"),
    "nearly whole": (offset_by(1.001 * window()), "offsets"),
    "reversed": (offset_by(-window()), "offsets"),
    "one point moved": (offset_by(bent()), "offsets"),
    "diagonal": (offset_by(window()[..., :1].repeat(1, 1, 1, 2)), "offsets"),
    "even": (offset_by(window()[:, 1:, 1:]), "even side"),
    "clamped": (spelled(points=lambda c: (c + window()).clamp(-100, 100)), "passes through Clip"),
    "whole pixels": (
        spelled(points=lambda c: (c + window()).long().float()),
        "passes through Cast",
    ),
    "rounded": (spelled(points=lambda c: (c + window()).half().float()), "passes through Cast"),
    "learned dilation": (spelled(points=lambda c: c + c.sigmoid() * window()), "offsets|data"),
    "samples reversed": (spelled(points=lambda c: (c + window()).flip(0)), "for each sample"),
    "dilated from no motion": (
        spelled(start=pixel_grid, points=lambda c: c + 2 * window()),
        "offsets",
    ),
}


def inputs(batch, height, width):
    return tuple(torch.randn(2, batch, 4, height, width))


def stock_file(function, path, is_dynamic, dynamo=False):
    free = dict.fromkeys((0, 2, 3), FREE) if dynamo else {0: "n", 2: "h", 3: "w"}
    options = (
        {"dynamic_shapes": (free, free)} if dynamo else {"dynamic_axes": {"a": free, "b": free}}
    )
    torch.onnx.export(
        Pair(function).eval(),
        inputs(*SIZES[0]),
        path,
        input_names=["a", "b"],
        dynamo=dynamo,
        verbose=False,
        external_data=False,
        **(options if is_dynamic else {}),
    )
    return path


def assert_right(function, path, is_dynamic):
    session = hosts.session(path)
    for size in SIZES if is_dynamic else SIZES[:1]:
        given = inputs(*size)
        assert_matches(hosts.run_session(session, given), function(*given), note=str(size))


def operators_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


either_size = pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "free"])


@either_size
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, is_dynamic, tmp_path):
    function, count = SPELLINGS[name]
    path = stock_file(function, tmp_path / "model.onnx", is_dynamic)
    report = trt_plugins.convert(path, path)
    assert (report.plugin_nodes, report.kept) == ({"VolumeLookup": count}, [])
    assert "GridSample" not in operators_in(path)
    assert_right(function, path, is_dynamic)
    for options in ({"channels_last": True}, {"portable": True}):
        trt_plugins.convert(path, tmp_path / "other.onnx", **options)
        assert_right(function, tmp_path / "other.onnx", is_dynamic)


@either_size
@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_kept_with_a_reason(name, is_dynamic, tmp_path):
    function, reason = LOOKALIKES[name]
    path = stock_file(function, tmp_path / "model.onnx", is_dynamic)
    report = trt_plugins.convert(path, path)
    (line,) = report.kept
    assert not report.plugin_nodes and "and 1 more like it" in line and "ops.volume_lookup" in line
    assert any(part in line for part in reason.split("|")), line


def test_size_that_tracing_froze_is_kept(tmp_path):
    def frozen(volume, points):
        lengths = torch.tensor([int(volume.shape[3]), int(volume.shape[2])])
        return functional.grid_sample(volume, 2 * points / (lengths - 1) - 1, align_corners=True)

    function, path = spelled(sample=frozen), tmp_path / "model.onnx"
    report = trt_plugins.convert(stock_file(function, path, True), path)
    assert not report.plugin_nodes and "not normalised by the size of the map" in report.kept[0]
    report = trt_plugins.convert(stock_file(function, path, False), path)
    assert report.plugin_nodes == {"VolumeLookup": 1}
    assert_right(function, path, False)


@either_size
def test_warp_is_no_near_miss(is_dynamic, tmp_path):
    def warp(a, b):
        return by_corners(a, (pixel_grid(a) + b[:, :2]).permute(0, 2, 3, 1))

    path = stock_file(warp, tmp_path / "model.onnx", is_dynamic)
    report = trt_plugins.convert(path, path)
    assert (report.plugin_nodes, report.kept) == ({}, [])


def test_warp_by_a_resized_flow_is_no_near_miss(tmp_path):
    def warp(a, b):
        motion = functional.interpolate(b[:, :2], (4, 6), mode="bilinear")
        return functional.grid_sample(a, motion.permute(0, 2, 3, 1), align_corners=False)

    path = stock_file(warp, tmp_path / "model.onnx", True)
    report = trt_plugins.convert(path, path)
    assert (report.plugin_nodes, report.kept) == ({}, [])


@either_size
def test_default_exporter(is_dynamic, tmp_path):
    def three(a, b):
        return flow(a, b), flow(a, b, by_centres, start=pixel_grid), geometry(a, b)

    path = stock_file(three, tmp_path / "model.onnx", is_dynamic, dynamo=True)
    report = trt_plugins.convert(path, path)
    assert (report.plugin_nodes, report.kept) == ({"VolumeLookup": 6}, [])
    assert_right(three, path, is_dynamic)


@either_size
@pytest.mark.parametrize("name", ["raft", "geometry"])
def test_portable_form_converts_back(name, is_dynamic, tmp_path):
    function, count = SPELLINGS[name]
    path = stock_file(function, tmp_path / "model.onnx", is_dynamic)
    counts = [
        trt_plugins.convert(path, path, portable=portable).plugin_nodes
        for portable in (False, True, False)
    ]
    assert counts == [{"VolumeLookup": count}, {}, {"VolumeLookup": count}]
    assert_right(function, path, is_dynamic)


IN_A_LOOP = """
<ir_version: 9, opset_import: ["": 20]>
updates (float[pixels,1,rows,columns] volume, float[pixels,1,1,2] start) => (float[3,pixels,1,3,1] y) {
    count = Constant<value_int = 3>()
    yes = Constant<value = bool {1}>()
    offsets = Constant<value = float[1,3,1,2] {-1, 0, 0, 0, 1, 0}>()
    half = Constant<value_float = 0.5>()
    one = Constant<value_float = 1.0>()
    order = Constant<value_ints = [3, 2]>()
    shape = Shape(volume)
    sides = Gather(shape, order)
    lengths = Cast<to = 1>(sides)
    halves = Mul(lengths, half)
    last, y = Loop(count, yes, start) <body = step (int64 at, bool go, float[pixels,1,1,2] centres)
            => (bool again, float[pixels,1,1,2] next, float[pixels,1,3,1] sampled) {
        again = Identity(go)
        next = Add(centres, half)
        points = Add(next, offsets)
        scaled = Div(points, halves)
        grid = Sub(scaled, one)
        sampled = GridSample<mode = "linear">(volume, grid)
    }>
}
"""


def test_lookup_in_a_loop_of_a_volume_that_is_an_input(tmp_path):
    source, target = tmp_path / "source.onnx", tmp_path / "target.onnx"
    onnx.save(onnx.parser.parse_model(IN_A_LOOP), source)
    report = trt_plugins.convert(source, target)
    assert (report.plugin_nodes, report.kept) == ({"VolumeLookup": 1}, [])
    for pixels, rows, columns in (7, 5, 6), (1, 1, 1), (40, 9, 3):
        given = [torch.randn(pixels, 1, rows, columns), 3 * torch.rand(pixels, 1, 1, 2) - 1]
        assert_matches(*(hosts.run_session(hosts.session(x), given) for x in (target, source)))


def test_export_in_float16_and_without_recognition(tmp_path):
    path, given = tmp_path / "model.onnx", inputs(*SIZES[0])
    report = trt_plugins.export(Pair(flow), given, path, dtype=torch.float16, dynamo=False)
    assert report.plugin_nodes == {"VolumeLookup": 1} and not report.departures
    assert report.max_difference is not None and "5x5 in 2 levels" in report.replaced[0]
    assert not trt_plugins.export(
        Pair(flow), given, path, recognise=False, dynamo=False
    ).plugin_nodes
