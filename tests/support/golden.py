"""Golden files: each dialect as a function of the file's inputs and attributes."""

import json
import math

import numpy as np
import torch

from trt_plugins import compat, ops
from trt_plugins.compat import caffe, cntk, mmcv, paddle

# These stay float32 when the features are in half precision.
COORDINATES = ("rois", "coords", "boxes", "scores")


def pack(x, *parameters, **attrs):
    module = mmcv.CARAFEPack(**attrs)
    for name, value in zip(module.state_dict(), parameters, strict=True):
        layer, key = name.split(".")
        getattr(module, layer)._parameters[key] = value
    return module(x)


def normalizer(logits, scale_factor, up_kernel, up_group):
    """The masks that the fused op applies, read back through features that pick one tap each."""
    batch, _, height, width = logits.shape
    reach, taps = up_kernel // 2, up_kernel**2
    padded = torch.nn.functional.pad(logits, [reach] * 4)
    rows, columns = torch.arange(height + 2 * reach)[:, None], torch.arange(width + 2 * reach)
    # Each window holds every class once, so the output for a class is one tap's weight.
    classes = rows % up_kernel * up_kernel + columns % up_kernel
    features = (
        (classes == torch.arange(taps)[:, None, None]).to(logits).repeat(batch, up_group, 1, 1)
    )
    by_class = ops.carafe_logits(features, padded, up_kernel, up_group, scale_factor).float()
    margin = reach * scale_factor
    by_class = by_class[:, :, margin:-margin, margin:-margin].unflatten(1, (up_group, taps))
    met = torch.stack(
        [classes[i : i + height, j : j + width] for i in range(up_kernel) for j in range(up_kernel)]
    )
    met = (
        met.repeat_interleave(scale_factor, 1).repeat_interleave(scale_factor, 2).to(logits.device)
    )
    return by_class.gather(2, met.expand_as(by_class)).flatten(1, 2)


def mnn(x, weight, bias, **attrs):
    stride, padding, dilation = (
        [attrs[f"{name}Y"], attrs[f"{name}X"]] for name in ("stride", "pad", "dilate")
    )
    activation = "relu6" if attrs["relu6"] else "relu" if attrs["relu"] else None
    return ops.conv_transpose(
        x, weight, bias, stride, padding, attrs["outPads"], attrs["group"], dilation, activation
    )


def onnx_unpool(x, indices, output_shape=None, *, kernel_shape, strides, pads):
    return ops.max_unpool(
        x, indices, kernel_shape, strides, pads, output_shape, index_scope="tensor"
    )


def module(kind):
    return lambda *inputs, **attrs: kind(**attrs)(*inputs)


def raft(fmap1, fmap2, coords, **attrs):
    return compat.raft.CorrBlock(fmap1, fmap2, **attrs)(coords)


def cntk_pool(x, pooling_type, **attrs):
    return cntk.pooling(x, getattr(cntk, pooling_type), **attrs)


def mmcv_nms(boxes, scores, groups, type, **attrs):
    assert type == ("soft_nms" if "method" in attrs else "nms")
    kept = ops.nms(boxes[None], scores[None], groups[None], max_count=300, **attrs)
    return kept[0][0], kept[1][0]


def pyramid(rois, levels, first_side, featmap_strides, output_size, **attrs):
    """Boxes of `first_side` start the second level, and each later one starts at twice the side."""
    scales = [1 / stride for stride in featmap_strides]
    thresholds = [(first_side * 2**at) ** 2 for at in range(len(levels) - 1)]
    return ops.roi_pyramid(levels, rois, output_size, scales, thresholds, **attrs)


def torchvision_pyramid(rois, *levels, canonical_scale, canonical_level, **attrs):
    second_level = math.log2(attrs["featmap_strides"][1])
    side = canonical_scale * 2 ** (second_level - canonical_level)
    return pyramid(rois, levels, side, aligned=False, **attrs)


DIALECTS = {
    ("carafe", "mmcv"): module(mmcv.CARAFE),
    ("carafe", "mmcv_normalizer"): normalizer,
    ("carafe", "mmcv_pack"): pack,
    ("conv", "cntk"): lambda x, weight, **attrs: cntk.convolution(weight, x, **attrs),
    ("conv", "torch"): ops.conv,
    ("corner_pool", "mmcv"): module(mmcv.CornerPool),
    ("corr_lookup", "raft"): raft,
    ("corr_lookup", "torchvision"): raft,
    ("correlation", "flownet2_pytorch"): module(compat.flownet2.Correlation),
    ("correlation", "flownet_caffe"): caffe.correlation,
    ("correlation", "gwcnet"): compat.gwcnet.build_gwc_volume,
    ("correlation", "mmcv"): module(mmcv.Correlation),
    ("correlation", "paddle"): paddle.correlation,
    ("correlation", "sampler"): module(
        compat.spatial_correlation_sampler.SpatialCorrelationSampler
    ),
    ("deconv", "cntk"): lambda x, weight, **attrs: cntk.convolution_transpose(weight, x, **attrs),
    ("deconv", "mnn"): mnn,
    ("deconv", "torch"): ops.conv_transpose,
    ("pool", "cntk_avg"): cntk_pool,
    ("pool", "cntk_max"): cntk_pool,
    ("pool", "torch_avg"): ops.avg_pool,
    ("pool", "torch_max"): lambda x, **attrs: ops.max_pool(x, return_indices=True, **attrs),
    ("roi_pool", "cntk"): lambda x, rois, **attrs: cntk.roipooling(
        x, rois, cntk.MAX_POOLING, **attrs
    ),
    ("roi_pool", "cntk_relative"): lambda x, rois, pooledHeight, pooledWidth: (
        cntk.roipooling_relative(x, rois, (pooledHeight, pooledWidth))
    ),
    ("roi_pool", "mmcv"): module(mmcv.RoIPool),
    ("roi_pool", "mxnet"): caffe.roi_pooling,
    ("roi_pool", "onnx"): lambda x, rois, pooled_shape, spatial_scale: ops.roi_pool(
        x, rois, pooled_shape, spatial_scale, "onnx"
    ),
    ("roi_pool", "paddle"): paddle.roi_pool,
    ("roi_pool", "torchvision"): ops.roi_pool,
    ("roi_pyramid", "mmdet"): lambda rois, *levels, finest_scale, **attrs: pyramid(
        rois, levels, 2 * finest_scale, **attrs
    ),
    ("roi_pyramid", "torchvision"): torchvision_pyramid,
    ("nms", "mmcv"): mmcv_nms,
    ("unpool", "cntk"): lambda x, source, **attrs: cntk.unpooling(
        x, source, cntk.MAX_UNPOOLING, **attrs
    ),
    ("unpool", "onnx"): onnx_unpool,
    ("unpool", "torch"): ops.max_unpool,
}


class Golden:
    def __init__(self, path):
        with np.load(path) as file:
            self.meta = json.loads(str(file["meta"]))
            self.arrays = {name: torch.from_numpy(file[name]) for name in file if name != "meta"}
        key = self.meta["family"], self.meta["dialect"]
        assert key in DIALECTS, f"{path.name}: unknown family and dialect {key}"
        self.dialect, self.attrs = DIALECTS[key], dict(self.meta["attrs"])
        self.names = [name for name in self.meta["inputs"] if name != "output_shape"]
        if "output_shape" in self.meta["inputs"]:
            self.attrs["output_shape"] = self.arrays["output_shape"].tolist()
        if "pooling_input" in self.arrays:
            self.arrays["pooling_input"] = self._ranks(self.arrays["pooling_input"])

    @staticmethod
    def _ranks(values):
        """Only this input's order matters, and rounding it would make new ties. Ranks within a plane
        have the same order, and as signed integers they are exact in every type.
        """
        assert math.prod(values.shape[2:]) <= 512
        flat = values.flatten(2)
        return ((flat[..., None] > flat[..., None, :]).sum(-1) - 256).float().view_as(values)

    def inputs(self, device):
        return [self.arrays[name].to(device) for name in self.names]

    def function(self, dtype):
        """Takes and gives float32, and computes in `dtype`."""

        def run(*inputs):
            features = [
                x.is_floating_point() and name not in COORDINATES
                for name, x in zip(self.names, inputs, strict=True)
            ]
            result = self.dialect(
                *(x.to(dtype) if cast else x for x, cast in zip(inputs, features, strict=True)),
                **self.attrs,
            )
            return (result[0].float(), result[1]) if isinstance(result, tuple) else result.float()

        return run
