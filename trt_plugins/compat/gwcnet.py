"""GwcNet's group-wise cost volume."""

from torch import Tensor

from trt_plugins import ops


def build_gwc_volume(
    refimg_fea: Tensor, targetimg_fea: Tensor, maxdisp: int, num_groups: int
) -> Tensor:
    """Builds a stereo cost volume with a score for each group of channels.

    Args:
        refimg_fea: `[N, C, H, W]`, the features of the left image.
        targetimg_fea: `[N, C, H, W]`, those of the right image.
        maxdisp: How many disparities are tried, from 0 up.
        num_groups: Into how many groups the channels are split. It must divide C.

    Returns:
        Means of products, as `[N, num_groups, maxdisp, H, W]`. Plane d pairs x with the target's x - d.
    """
    flat = ops.correlation(
        refimg_fea,
        targetimg_fea,
        (1, maxdisp),
        dilation_patch=(1, -1),
        first_shift=0,
        groups=num_groups,
    )
    return flat.view(flat.shape[0], num_groups, maxdisp, flat.shape[2], flat.shape[3])
