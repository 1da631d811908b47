import pytest
import torch
from support import cases
from support.compare import as_list, assert_matches

from models import stock
from trt_plugins import PluginError, ops


def gradients(function, inputs, count, cotangent=None):
    leaves = [x.requires_grad_() for x in inputs[:count]]
    output = as_list(function(*inputs))[0]
    cotangent = torch.randn(output.shape).to(torch.bfloat16) if cotangent is None else cotangent
    return torch.autograd.grad(output, leaves, cotangent.to(output)), cotangent


@pytest.mark.parametrize("name", cases.TABLE)
def test_gradcheck(name):
    for seed in range(5):
        case = cases.make(name, seed, tiny=True)
        features = [x.requires_grad_() for x in case.inputs(torch.float64)[: len(case.features)]]
        assert torch.autograd.gradcheck(
            lambda *leaves, case=case: as_list(case.ours(*leaves, *case.others))[0].clamp(min=-1e3),
            features,
        )


@pytest.mark.parametrize("name", cases.TABLE)
def test_matches_autograd_through_the_reference(name, device, dtype):
    for seed in range(12 if dtype == torch.float32 else 3):
        # PyTorch sends a gradient to every value of a collision, so only tiny cases, with none, compare.
        case = cases.make(name, seed, tiny=name == "max_unpool")
        if dtype != torch.float32 and name.startswith("conv"):
            # Rounding may move a sum across the activation's corner.
            case = cases.make(
                name,
                next(
                    s
                    for s in range(20 * seed, 99)
                    if not cases.make(name, s).ours.keywords["activation"]
                ),
            )
        inputs, count = case.inputs(dtype, device), len(case.features)
        exact_inputs = [x.cpu().double() for x in inputs[:count]] + list(case.others)
        actual, cotangent = gradients(case.ours, inputs, count)
        expected, _ = gradients(case.reference, exact_inputs, count, cotangent)
        assert_matches(actual, expected, dtype, note=f"seed {seed}")


def test_unpooling_collisions_follow_pytorch(device):
    x, indices = torch.randn(2, 3, 4, 4), torch.randint(64, (2, 3, 4, 4))
    expected, cotangent = gradients(
        lambda x: torch.nn.functional.max_unpool2d(x, indices, 2), [x.clone()], 1
    )
    actual, _ = gradients(
        lambda x: ops.max_unpool(x, indices.to(device), 2), [x.to(device)], 1, cotangent
    )
    assert_matches(actual, expected, exact=True)


@pytest.mark.parametrize("name", ["corr_lookup", "volume_lookup"])
def test_lookup_coordinates(name, device):
    for seed in range(6):
        case = cases.make(name, seed)
        count = len(case.features) + 1
        actual, cotangent = gradients(case.ours, case.inputs(device=device), count)
        expected, _ = gradients(case.reference, case.inputs(torch.float64), count, cotangent)
        assert_matches(actual[-1], expected[-1], note=f"seed {seed}")


@pytest.mark.parametrize("name", cases.TABLE)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_second_derivative_is_right_or_an_error(name, seed):
    case = cases.make(name, seed, tiny=True)

    def second(function):
        inputs = case.inputs(torch.float64)
        leaves = [x.requires_grad_() for x in inputs[: len(case.features)]]
        loss = as_list(function(*inputs))[0].clamp(min=-1e3).square().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    metric = getattr(case.ours, "keywords", {}).get("metric", "product")
    if name in ("roi_pool", "roi_pyramid", "corr_lookup", "volume_lookup") or metric != "product":
        with pytest.raises(PluginError, match="second derivatives are not implemented"):
            second(case.ours)
    else:
        assert_matches(second(case.ours), second(case.reference))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", cases.TABLE)
def test_deterministic_mode_repeats_or_raises(name, device, deterministic):
    case = cases.make(name, 3)

    def backward(cotangent=None):
        return gradients(case.ours, case.inputs(device=device), len(case.features), cotangent)

    if device == "cuda" and name in ("roi_pool", "roi_pyramid", "corr_lookup"):
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            backward()
        return
    first, cotangent = backward()
    for _ in range(3):
        assert_matches(backward(cotangent)[0], first, exact=True)


def test_corner_ties_go_to_the_element_scanned_last(device):
    x = torch.ones(1, 1, 1, 4, device=device)
    actual, cotangent = gradients(lambda x: ops.corner_pool(x, "left"), [x], 1)
    assert_matches(actual, cotangent, exact=True)
    assert_matches(
        actual, gradients(lambda x: stock.corner_pool(x, "left"), [x.cpu()], 1, cotangent)[0]
    )
