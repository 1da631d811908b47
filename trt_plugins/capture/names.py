"""Which of our calls a block's name suggests."""

import functools
import re

# Patterns of a name's words, the most telling first.
_CALLS = {
    r"\w*carafe\w*": "ops.carafe(x, masks, kernel_size, groups, scale), or ops.carafe_logits before the softmax",
    r"gwc|group ?wise corr(elation)?": "compat.gwcnet.build_gwc_volume(left, right, disparities, groups)",
    r"corr(elation)? ?(block|lookup|pyramid)": (
        "ops.corr_lookup(fmap1, pyramid, coords, radius), or ops.volume_lookup for a stored volume"
    ),
    r"corr|correlat(e|ion)|cost ?volume": "ops.correlation(a, b, patch_size)",
    r"(corner|top|bottom|left|right) ?pool(ing)?": "ops.corner_pool(x, mode)",
    r"(roi|ro i) ?(max )?pool(ing)?": "ops.roi_pool(x, rois, output_size, spatial_scale)",
    r"(max ?)?un ?pool(ing)?": "ops.max_unpool(x, indices, kernel_size)",
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@functools.lru_cache(maxsize=4096)
def call_like(name: str) -> str | None:
    """For `MyCorrBlock` or `CARAFE2`, say. None for `correct`, whose words are not ours."""
    words = " ".join(_WORD.findall(name)).lower()
    # In a name such as CARAFEplus, the capitals do not mark the words.
    spellings = f"{words}, {name.lower().replace('_', ' ')}"
    for pattern, call in _CALLS.items():
        if re.search(rf"\b({pattern})\b", spellings):
            return f"trt_plugins.{call}"
    return None


def with_advice(reason: str, name: str) -> str:
    call = call_like(name)
    return f"{reason}. If it computes the same, call {call}" if call else reason
