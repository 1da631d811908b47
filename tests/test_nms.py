"""Nms against upstream results and a plain reference, in every kernel and host."""

import math

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torchvision
from support import cases, hosts, nodes, tensorrt_host
from support.compare import assert_matches
from support.golden import Golden

import trt_plugins
from trt_plugins import PluginError, native, nn, ops
from trt_plugins.onnx import graphs, storage

pytestmark = pytest.mark.sanitized
METHODS = ["hard", "linear", "gaussian", "naive"]


def pytest_generate_tests(metafunc):
    if "golden" in metafunc.fixturenames:
        paths = sorted(metafunc.config.getoption("--golden").rglob("nms/*.npz"))
        metafunc.parametrize("golden", paths, ids=[path.stem for path in paths])


def reference_of_image(boxes, scores, groups, given):
    widened = boxes + torch.tensor([0, 0, 1, 1]) * given["offset"]
    overlaps = torchvision.ops.box_iou(widened, widened).nan_to_num(0) * (groups[:, None] == groups)
    scores, threshold = scores.clone(), given["iou_threshold"]
    alive, kept = scores > -math.inf, []
    while alive.any() and len(kept) < given["max_count"]:
        best = int((alive & (scores == scores[alive].max())).nonzero()[0])
        kept.append((float(scores[best]), best))
        alive[best], iou = False, overlaps[best]
        if given["method"] == "hard":
            alive &= iou <= threshold
            continue
        if given["method"] == "gaussian":
            scores *= torch.exp(-iou * iou / given["sigma"])
        else:
            scores *= 1 - (iou >= threshold) * (iou if given["method"] == "linear" else 1)
        alive &= scores >= given["min_score"]
    return kept + [(-math.inf, -1)] * (given["max_count"] - len(kept))


def reference(call):
    boxes, scores, *groups = call.inputs
    images = zip(boxes, scores, groups[0] if groups else torch.zeros_like(scores), strict=True)
    kept = torch.tensor([reference_of_image(*image, call.attributes) for image in images])
    return kept[..., 0], kept[..., 1].long()


def crowd(draw, images, count, side=60):
    """Whole coordinates make overlaps exact, and put some of them right on the threshold."""
    corners = (side * draw.uniform_tensor(images, count, 2)).floor()
    return torch.cat([corners, corners + (30 * draw.uniform_tensor(images, count, 2)).floor()], 2)


def random_call(seed, method):
    draw = cases.Draw(seed)
    images, count = draw.size(3), draw.choice([draw.size(9), draw.size(300), draw.size(1500)])
    scores = draw.uniform_tensor(images, count)
    if method == "hard":
        # With ties, both zeros and negative scores.
        scores = draw.choice([scores, draw.scores(images, count).float()])
    for unusable in (math.nan, -math.inf):
        scores[draw.uniform_tensor(images, count) < 0.1] = unusable
    groups = (draw.uniform_tensor(images, count) * draw.size(5)).long()
    groups = (groups - 1) * draw.choice([1, 2**40])
    attributes = {
        "max_count": draw.choice([draw.size(5), draw.size(80), 400 if method == "hard" else 30]),
        "iou_threshold": draw.choice([0.125, 0.25, 0.5, 0.5, 1.0]),
        "offset": draw.randint(0, 1),
        "method": method,
        "sigma": draw.choice([0.5, 0.1]),
        "min_score": draw.choice([1e-3, 0.3]),
    }
    inputs = [crowd(draw, images, count), scores, groups]
    return nodes.NodeCall("Nms", attributes, inputs[: 2 + (seed % 4 > 0)])


def in_every_kernel(call, device):
    op = native.op_table()["Nms"]
    for kernel in op.cuda_kernels if device == "cuda" else op.cpu_kernels:
        is_hard = call.attributes.get("method", "hard") == "hard"
        if kernel not in (["soft"] if is_hard else ["all_pairs", "batches"]):
            for offset in (0, 1):
                yield nodes.run_guarded(call.to(device), kernel, offset, threads=1 + offset)
                assert native.last_kernel() == kernel


@pytest.mark.parametrize("host", hosts.HOSTS)
def test_upstream_results(golden, host, device):
    case = Golden(golden)
    scores, indices = hosts.HOSTS[host](case.function(torch.float32), case.inputs(device))
    count = len(case.arrays["expected"])
    assert indices.tolist() == case.arrays["expected"].tolist() + [-1] * (len(indices) - count)
    torch.testing.assert_close(scores[:count].cpu(), case.arrays["expected_scores"])
    assert scores[count:].isneginf().all()


@pytest.mark.parametrize("method", METHODS)
def test_every_kernel_matches_the_reference(method, device):
    for seed in range(30 if method == "hard" else 10):
        call = random_call(seed, method)
        expected = reference(call)
        for actual in in_every_kernel(call, device):
            assert_matches(actual, expected, exact=method == "hard", note=str(call))


@pytest.mark.parametrize(
    ("count", "group_count", "side", "max_count", "levels"),
    [
        (4819, 5, 90, 1000, 0),
        (30000, 80, 20, 100, 0),
        (30000, 1, 20, 3000, 0),
        (5000, 300, 10, 5000, 2),
        (9000, 1, 30, 9000, 3),
        (9000, 700, 60, 8000, 1),
    ],
)
def test_many_candidates_match_torchvision(count, group_count, side, max_count, levels, device):
    """With `levels`, the scores take only so many values, and thousands tie."""
    draw = cases.Draw(count)
    boxes, scores = crowd(draw, 1, count, side), draw.uniform_tensor(1, count)
    scores = (scores * levels).floor() if levels else scores
    groups = (draw.uniform_tensor(1, count) * group_count).long()
    order = scores[0].argsort(descending=True, stable=True)
    apart = (boxes + 128 * groups[..., None])[0, order].double()
    kept = order[torchvision.ops.nms(apart, -torch.arange(count).double(), 0.25)][:max_count]
    attributes = {"max_count": max_count, "iou_threshold": 0.25}
    call = nodes.NodeCall("Nms", attributes, [boxes, scores, groups]).to(device)
    (indices,) = nodes.run_guarded(call)[1]
    assert indices.tolist() == kept.tolist() + [-1] * (max_count - len(kept))


def test_a_long_chain_of_rivals(device):
    """Each box overlaps only its neighbours, so every verdict depends on the one before."""
    left = torch.arange(2000.0)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    call = nodes.NodeCall("Nms", {"max_count": 1001}, [boxes[None], -left[None]])
    for _, (indices,) in in_every_kernel(call, device):
        assert indices.tolist() == [*range(0, 2000, 2), -1]


@pytest.mark.parametrize("method", ["hard", "linear", "naive"])
@pytest.mark.parametrize(("count", "live_share"), [(3000, 1), (20000, 0.02), (20000, 0.4)])
def test_kernels_agree_on_a_crowd_that_outlasts_a_batch(count, live_share, method, device):
    """The boxes are so alike that the best thousand do not hold all that are kept."""
    draw = cases.Draw(count)
    boxes, scores = crowd(draw, 2, count, 2), draw.uniform_tensor(2, count)
    scores[draw.uniform_tensor(2, count) > live_share] = -math.inf
    groups = (draw.uniform_tensor(2, count) * 2).long()
    attributes = {"max_count": 150, "iou_threshold": 0.25, "method": method}
    call = nodes.NodeCall("Nms", attributes, [boxes, scores, groups])
    expected = nodes.run_guarded(call, "plain")
    assert_matches(nodes.run_guarded(call.to(device)), expected, exact=True)


@pytest.mark.parametrize("method", METHODS)
def test_unusable_boxes_overlap_nothing(method, device):
    good = [0.0, 0, 4, 4]
    unusable = [[*good[:at], math.nan, *good[at + 1 :]] for at in range(4)]
    unusable += [[-math.inf, 0, math.inf, 4], [4, 4, 0, 0], [2, 2, 2, 2]]
    boxes = torch.tensor([[*unusable, good, *unusable]])
    scores = torch.linspace(1, 0.5, boxes.shape[1])[None]
    call = nodes.NodeCall("Nms", {"max_count": boxes.shape[1], "method": method}, [boxes, scores])
    for actual in in_every_kernel(call, device):
        assert_matches(actual, [scores, torch.arange(boxes.shape[1])[None]], exact=True)


@pytest.mark.parametrize("host", hosts.HOSTS)
def test_one_session_takes_fewer_candidates_or_none(host, device):
    call = random_call(1, "hard")
    run = hosts.opened(host, call.to(device))
    for count in (0, 1, call.inputs[0].shape[1]):
        fewer = nodes.NodeCall("Nms", call.attributes, [x[:, :count].clone() for x in call.inputs])
        assert_matches(run(fewer.to(device)), reference(fewer), exact=True)
    no_images = nodes.NodeCall("Nms", call.attributes, [x[:0] for x in call.inputs])
    assert [y.shape for y in run(no_images.to(device))] == [(0, call.attributes["max_count"])] * 2


def test_tensorrt_has_one_format_and_a_bounded_workspace(device):
    call = random_call(1, "hard")
    least = [native.TensorType(kind, (1, 1, *shape[2:])) for kind, shape in call.types()]
    creator = tensorrt_host.creators(device)["Nms", 1]
    layer = tensorrt_host.Layer(creator, call.attributes, least, call.types())
    assert layer.report.combinations == 1
    assert layer.report.workspace <= 1.5 * sum(x.nbytes for x in call.inputs)


@pytest.mark.parametrize("method", METHODS)
def test_portable_form(method, tmp_path):
    for seed in range(4):
        call = random_call(seed, method)
        node = ir.from_proto(hosts.node_model(call)).graph[0]
        types = {
            value.name: native.TensorType(kind, (None, None, *shape[2:]) if seed % 2 else shape)
            for value, (kind, shape) in zip(node.inputs, call.types(), strict=True)
        }
        ours, standard = tmp_path / "ours.onnx", tmp_path / "standard.onnx"
        storage.write_model(graphs.single_node_model(node, types), ours)
        assert not trt_plugins.convert(ours, standard, portable=True).plugin_nodes
        onnx.checker.check_model(standard, full_check=True)
        session = onnxruntime.InferenceSession(standard, providers=["CPUExecutionProvider"])
        assert_matches(hosts.run_session(session, call.inputs), reference(call), note=str(call))
        if seed % 2:
            call.inputs = [x[:, :0] for x in call.inputs]
            assert_matches(hosts.run_session(session, call.inputs), reference(call))


def test_module_compiles_and_takes_other_types(device):
    call = random_call(1, "hard")
    boxes, scores, groups = call.to(device).inputs
    module = torch.compile(nn.NMS(**call.attributes), fullgraph=True, backend="aot_eager")
    ranks = groups.unique(return_inverse=True)[1].int()
    actual = module(boxes.half(), scores.double().requires_grad_(), ranks)
    assert_matches(actual, reference(call), exact=True)
    assert not actual[0].requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["hard", "gaussian"])
def test_cuda_graph_follows_new_scores(method):
    call = random_call(2, method)
    inputs = call.to("cuda").inputs
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = ops.nms(*inputs, **call.attributes)
    for _ in range(2):
        inputs[1].copy_(call.inputs[1].uniform_())
        graph.replay()
        assert_matches(actual, reference(call))


def test_bad_arguments():
    boxes, scores = torch.zeros(1, 3, 4), torch.zeros(1, 3)
    for inputs, message in (
        ((boxes[0], scores), "boxes has rank 2"),
        ((boxes[..., :3], scores), "boxes .*expected"),
        ((boxes, scores, scores), "groups is float32, expected int64"),
        ((boxes, scores, scores[:, :2].long()), "groups .*expected"),
    ):
        with pytest.raises(PluginError, match=f"Nms: .*{message}"):
            ops.nms(*inputs, max_count=2)
