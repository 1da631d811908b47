"""CARAFE and ROI kernels on the GPU, at sizes that the random cases of test_kernels.py stay under."""

import pytest
import torch
from support import nodes
from support.compare import assert_matches

from trt_plugins import native, ops

pytestmark = pytest.mark.gpu
each_layout = pytest.mark.parametrize(
    "layout", [native.ROW_MAJOR, native.CHANNELS_LAST], ids=["row_major", "channels_last"]
)


def calls_of_training(function, *inputs):
    with nodes.recording() as calls:
        output = function(*(x.cuda().requires_grad_() for x in inputs))
        output.backward(torch.randn_like(output))
    return calls


def assert_like_plain(call, layout, dtype):
    """Gives the kernel that was chosen."""
    expected = nodes.run_guarded(call, "plain")
    assert_matches(nodes.run_guarded(call, layout=layout), expected, dtype, note=str(call))
    return native.last_kernel().removesuffix("_last")


def random_rois(count, shape):
    """Of up to half the map, some beyond its edge, and some of no image."""
    sizes = torch.tensor([shape[3], shape[2]])
    corners = (1.1 * torch.rand(count, 2) - 0.1) * sizes
    ends = corners + torch.rand(count, 2) * sizes / 2
    return torch.cat([torch.randint(-1, shape[0], (count, 1)), corners, ends], 1).cuda()


@each_layout
@pytest.mark.parametrize("from_logits", [0, 1])
@pytest.mark.parametrize(
    ("channels", "groups", "kernel", "scale"), [(2, 1, 3, 8), (3, 2, 5, 6), (37, 1, 7, 12)]
)
def test_carafe_at_a_large_scale(channels, groups, kernel, scale, from_logits, layout, dtype):
    masks = torch.randn(2, groups * (kernel * scale) ** 2, 5, 11)
    masks = masks if from_logits else torch.pixel_shuffle(masks, scale)
    attributes = {"kernel_size": kernel, "group": groups, "scale": scale}
    inputs = [torch.randn(2, groups * channels, 5, 11).to(dtype), masks.to(dtype)]
    call = nodes.NodeCall("Carafe", attributes | {"from_logits": from_logits}, inputs)
    for variant in (call, nodes.with_epilogue(call, scale)):
        assert assert_like_plain(variant.to("cuda"), layout, dtype) == "runs"


@each_layout
@pytest.mark.parametrize("kernel", [3, 5, 7])
def test_carafe_doubles_many_channels(kernel, layout, dtype):
    inputs = [torch.randn(2, 200, 11, 21), torch.randn(2, 4 * kernel**2, 11, 21)]
    inputs[0][1, 70, 4, 9] = torch.inf
    attributes = {"kernel_size": kernel, "from_logits": 1}
    call = nodes.NodeCall("Carafe", attributes, [x.to(dtype) for x in inputs])
    for variant in (call, nodes.with_epilogue(call, kernel)):
        assert assert_like_plain(variant.to("cuda"), layout, dtype) != "plain"


@each_layout
@pytest.mark.parametrize("width", [36, 37])
def test_carafe_gradients_over_many_channels(width, layout, dtype):
    inputs = torch.randn(2, 200, 19, width).to(dtype), torch.randn(2, 25, 38, 2 * width).to(dtype)
    for call in calls_of_training(lambda x, masks: ops.carafe(x, masks, 5), *inputs)[1:]:
        assert assert_like_plain(call, layout, dtype) != "plain"
        # As after an overflow in mixed precision. It reaches only the results that it belongs to.
        call.inputs[2][0, 3, 9, 30] = torch.inf
        if call.op == "CarafeFeaturesGradient":
            assert_like_plain(call, layout, dtype)


@each_layout
@pytest.mark.parametrize(("shape", "count"), [((2, 600, 30, 41), 900), ((1, 12, 70, 90), 300)])
def test_roi_pool_gradient_of_many_boxes(shape, count, layout, dtype):
    rois = random_rois(count, shape)
    x = torch.randn(shape).to(dtype)
    _, call = calls_of_training(lambda x: ops.roi_pool(x, rois, (14, 9)), x)
    assert_like_plain(call, layout, torch.float32)


@each_layout
@pytest.mark.parametrize(("shape", "sampling_ratio"), [((2, 300, 21, 35), 2), ((2, 9, 90, 141), 0)])
def test_roi_align_of_many_boxes(shape, sampling_ratio, layout, dtype):
    x = torch.randn(shape).to(dtype)
    rois = random_rois(600, x.shape)
    forward, backward = calls_of_training(
        lambda x: ops.roi_align(x, rois, (7, 14), 1, sampling_ratio), x
    )
    assert assert_like_plain(forward, layout, dtype) != "plain"
    assert assert_like_plain(backward, layout, torch.float32) == "tiles"


@each_layout
@pytest.mark.parametrize("channels", [96, 101, 256])
@pytest.mark.parametrize(("count", "bins"), [(3, (7, 7)), (20, (14, 9)), (70, (3, 2))])
def test_roi_pool_of_few_boxes_on_a_large_map(channels, count, bins, layout, dtype):
    shape = (2, channels, 90, 100)
    inputs = [torch.randn(shape).to("cuda", dtype), random_rois(count, shape)]
    call = nodes.NodeCall("RoiMaxPool", {"pooled_shape": bins}, inputs)
    assert assert_like_plain(call, layout, dtype) != "plain"


def test_aligned_tensors_pay_no_workspace_for_unaligned_ones():
    shapes = (2, 64, 20, 24), (2, 25, 40, 48), (2, 64, 40, 48)
    types = [native.TensorType("float16", shape) for shape in shapes]
    node = native.Node("CarafeFeaturesGradient", {"kernel_size": 5})
    plan = native.Plan(node, types, cuda=True, layout=native.CHANNELS_LAST)
    if plan.kernel != "products_last":
        pytest.skip("needs Ampere, and its shared memory")
    assert plan.workspace_bytes_for([256, 512, 784, 1024]) == 0
    assert plan.workspace_bytes_for([256, 512, 770, 1024]) == plan.workspace_bytes > 0
