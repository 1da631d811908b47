import torch

# The largest error allowed, as a share of the largest expected value. The half types get two units
# in the last place of that value, since their inputs are rounded too.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 2e-5,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
}


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_matches(actual, expected, dtype=torch.float32, exact=False, note=""):
    for got, wanted in zip(as_list(actual), as_list(expected), strict=True):
        got, wanted = (
            torch.as_tensor(got).detach().cpu().double(),
            torch.as_tensor(wanted).detach().cpu(),
        )
        largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        allowed = 0 if exact or not wanted.is_floating_point() else TOLERANCES[dtype] * largest
        torch.testing.assert_close(
            got,
            wanted.double(),
            rtol=0,
            atol=allowed,
            equal_nan=True,
            msg=lambda text: f"{note}\n{text}",
        )
