"""The stand-ins for mmcv's detection functions, called with the arguments that mmcv 2 passes."""

import pytest
import torch
import torchvision
from support.compare import assert_matches
from support.golden import Golden
from torch.nn import functional

from trt_plugins import PluginError
from trt_plugins.compat import _mmcv_detection as extension


@pytest.mark.parametrize("name", ["hard", "offset", "linear", "gaussian"])
def test_nms_gives_mmcvs_results(name, request):
    case = Golden(request.path.parent / f"golden/nms/mmcv_{name}.npz")
    boxes, scores, groups = case.inputs("cpu")
    boxes = boxes + (groups * (boxes.max() + 2))[:, None]
    settings = {"iou_threshold": case.attrs["iou_threshold"], "offset": case.attrs.get("offset", 0)}
    if "method" in case.attrs:
        settings |= {"sigma": 0.5, "min_score": case.attrs["min_score"]}
        dets, method = torch.empty(len(boxes), 5), {"linear": 1, "gaussian": 2}[name]
        kept = extension.softnms(boxes, scores, dets, method=method, **settings)
        assert_matches(dets[: len(kept), :4], boxes[kept], exact=True)
        assert_matches(dets[: len(kept), 4], case.arrays["expected_scores"])
    else:
        kept = extension.nms(boxes, scores, **settings)
        assert extension.nms(boxes[:0], scores[:0], **settings).shape == (0,)
    assert kept.tolist() == case.arrays["expected"].tolist()


def test_roi_align_and_its_gradient():
    x = torch.randn(2, 3, 9, 11, requires_grad=True)
    rois = torch.tensor([[1, 2.3, 1.1, 17, 12.5], [0, -3, 4, 9.2, 20]])
    expected = torchvision.ops.roi_align(x, rois, (2, 3), 0.5, 0, True)
    settings = {"aligned_height": 2, "aligned_width": 3, "spatial_scale": 0.5}
    settings |= {"sampling_ratio": 0, "aligned": True}
    output, grad_input, unused = torch.empty(2, 3, 2, 3), torch.zeros(x.shape), torch.empty(0)
    grad = torch.randn_like(output)
    with torch.no_grad():
        extension.roi_align_forward(x, rois, output, unused, unused, pool_mode=1, **settings)
        extension.roi_align_backward(
            grad, rois, unused, unused, grad_input, pool_mode=1, **settings
        )
    assert_matches([output, grad_input], [expected, *torch.autograd.grad(expected, x, grad)])
    with pytest.raises(PluginError, match="only pool_mode='avg'"):
        extension.roi_align_forward(x, rois, output, unused, unused, pool_mode=0, **settings)


def test_deformable_convolutions_with_a_whole_shift():
    """Every tap moves one pixel to the right, over an input whose first column is 0."""
    x, weight, bias = torch.randn(1, 4, 9, 8), torch.randn(6, 2, 3, 2), torch.randn(6)
    x[..., 0] = 0
    expected = functional.conv2d(x.roll(-1, 3), weight, None, (2, 1), (1, 0), (1, 2), 2)
    offset, output = torch.zeros(1, 12, *expected.shape[2:]), torch.empty_like(expected)
    offset[:, 1::2] = 1
    window = {"dH": 2, "dW": 1, "padH": 1, "padW": 0, "dilationH": 1, "dilationW": 2}
    extension.deform_conv_forward(x, weight, offset, output, None, None, group=2, **window)
    assert_matches(output, expected)

    mask = torch.full_like(offset[:, :6], 0.5)
    window = {
        "stride_h": 2,
        "stride_w": 1,
        "pad_h": 1,
        "pad_w": 0,
        "dilation_h": 1,
        "dilation_w": 2,
    }
    for with_bias in (False, True):
        operands = x, weight, bias if with_bias else bias[:0], None, offset, mask, output, None
        extension.modulated_deform_conv_forward(*operands, with_bias=with_bias, **window)
        assert_matches(output, expected / 2 + with_bias * bias[:, None, None])
