"""Each op against its reference, over seeded random shapes and attributes."""

import pytest
import torch
from support import cases
from support.compare import as_list, assert_matches
from torch.nn import functional

from models import stock
from trt_plugins import compat, ops


@pytest.mark.parametrize("name", cases.TABLE)
def test_matches_reference(name, device, dtype):
    for seed in range(24 if dtype == torch.float32 else 6):
        case = cases.make(name, seed)
        inputs = case.inputs(dtype, device)
        expected = case.reference(
            *(x.cpu().double() for x in inputs[: len(case.features)]), *case.others
        )
        actual = case.ours(*inputs)
        assert as_list(actual)[0].dtype == dtype
        assert_matches(actual, expected, dtype, case.exact, f"seed {seed}")


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pooling_matches_pytorch(axes, device):
    for seed in range(30):
        draw = cases.Draw(seed)
        kernel = draw.ints(axes, 1, 4)
        window = kernel, draw.ints(axes, 1, 3), [draw.randint(0, size // 2) for size in kernel]
        x, ceil_mode = draw.scores(2, 3, *draw.ints(axes, 4, 11)).float(), draw.random() < 0.5
        average = (*window, ceil_mode, draw.random() < 0.5)
        assert_matches(
            ops.avg_pool(x.to(device), *average),
            getattr(functional, f"avg_pool{axes}d")(x, *average),
        )
        x[draw.uniform_tensor(*x.shape) < 0.05] = torch.nan
        x[draw.uniform_tensor(*x.shape) < 0.2] = -torch.inf
        expected = getattr(functional, f"max_pool{axes}d")(x, *window, 1, ceil_mode, True)
        actual = ops.max_pool(x.to(device), *window, 1, ceil_mode, True)
        assert_matches(actual, expected, exact=True, note=f"seed {seed}")


def test_unpooling_takes_pytorchs_default_size(device):
    values, indices = functional.max_pool2d(torch.randn(2, 3, 9, 7), 3, 2, 1, return_indices=True)
    actual = ops.max_unpool(values.to(device), indices.to(device), 3, 2, 1)
    assert_matches(actual, functional.max_unpool2d(values, indices, 3, 2, 1), exact=True)


def test_input_without_a_batch_axis():
    x, weight = torch.randn(3, 8, 9), torch.randn(3, 3, 2, 4)
    assert_matches(
        ops.conv_transpose(x, weight, stride=2), functional.conv_transpose2d(x, weight, stride=2)
    )
    assert_matches(
        ops.conv(x, weight, padding="same"), functional.conv2d(x, weight, padding="same")
    )
    values, indices = ops.max_pool(x, (2, 2), return_indices=True)
    assert_matches((values, indices), functional.max_pool2d(x, 2, return_indices=True))
    assert_matches(
        ops.max_unpool(values, indices, (2, 2), output_size=x.shape),
        functional.max_unpool2d(values, indices, 2, output_size=(8, 9)),
    )


@pytest.mark.parametrize(
    ("direction", "shifts"), [(0, range(-3, 4)), (1, range(4)), (-1, range(-4, 0))]
)
def test_dispnet_shifts(direction, shifts):
    a, b = torch.randn(2, 2, 3, 4, 17)
    padded = functional.pad(b, (8, 8))
    expected = torch.stack(
        [(a * padded[..., 8 + 2 * shift :][..., :17]).mean(1) for shift in shifts], 1
    )
    actual = compat.caffe.correlation1d(
        a, b, max_displacement=6, stride2=2, pad_size=6, single_direction=direction
    )
    assert_matches(actual, expected)


def test_raft_stereo_block_and_paddle_corners():
    fmap1, fmap2 = torch.randn(2, 1, 6, 3, 20)
    coords = torch.rand(1, 2, 3, 20) * 20
    expected = stock.AllPairs(fmap1, fmap2, 3, 2, along_x=True)(coords[:, :1])
    assert_matches(compat.raft.CorrBlock1D(fmap1, fmap2, 3, 2)(coords), expected)
    for mode in ("top", "bottom", "left", "right"):
        assert_matches(
            getattr(compat.paddle, f"{mode}_pool")(fmap1),
            stock.corner_pool(fmap1, mode),
            exact=True,
        )


def test_cntk_transpose_is_the_adjoint_of_its_convolution():
    for seed in range(30):
        draw = cases.Draw(seed)
        x, weight = draw.normal(1, 2, *draw.ints(2, 4, 11)), draw.normal(3, 2, *draw.ints(2, 1, 4))
        options = {
            "strides": draw.ints(2, 1, 4),
            "auto_padding": [draw.random() < 0.7 for _ in "yx"],
        }
        y = compat.cntk.convolution(weight, x.requires_grad_(), **options)
        cotangent = draw.normal(*y.shape)
        (expected,) = torch.autograd.grad(y, x, cotangent)
        assert_matches(
            compat.cntk.convolution_transpose(
                weight, cotangent, output_shape=x.shape[1:], **options
            ),
            expected,
        )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_cpu_half_conversions_match_pytorch(half):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half).view(1, 1, -1, 1)
    assert_matches(ops.corner_pool(every_value, "left"), every_value, exact=True)
    for factor in (0.37, 1.5, 3e-3):
        weight = torch.full((1, 1, 1, 1), factor, dtype=half)
        assert_matches(
            ops.conv_transpose(every_value, weight),
            (every_value.float() * weight.float()).to(half),
            exact=True,
        )
