"""Channels-last calls of the sizes that networks make, which take other paths than small ones."""

import pytest
import torch
from support import nodes
from support.compare import assert_matches
from support.gpu_kernels import random, skip_before_ampere

from trt_plugins import native

pytestmark = pytest.mark.gpu


def carafe(shape, kernel=5, scale=2, group=1, from_logits=0):
    (batch, _, height, width), taps = shape, group * kernel**2
    masks = (
        (batch, taps * scale**2, height, width)
        if from_logits
        else (batch, taps, height * scale, width * scale)
    )
    attributes = {"kernel_size": kernel, "scale": scale, "group": group, "from_logits": from_logits}
    return "Carafe", attributes, [shape, masks]


def correlation(shape, shifts, **attributes):
    return "Correlation", {"shifts": shifts, **attributes}, [shape, shape]


def stereo(shape, disparities, group):
    return correlation(shape, (1, disparities), shift_step=(1, -1), first_shift=(0, 0), group=group)


def lookup(shape, radius):
    (batch, channels, height, width), along_x = shape, radius[0] == 0
    levels = [
        (batch, channels, height if along_x else height >> at, width >> at) for at in range(4)
    ]
    return "CorrLookup", {"radius": radius}, [shape, (batch, 2 - along_x, height, width), *levels]


# The kernel that float32 takes, that of the half types, and the call.
CALLS = {
    "fpn": ("vectors", "vectors_mma", carafe((2, 256, 50, 83), from_logits=1)),
    "grouped": ("vectors", "vectors_mma", carafe((3, 96, 41, 37), kernel=7, group=3)),
    "three_groups": ("vectors", "vectors_mma", carafe((2, 216, 21, 30), kernel=3, group=3)),
    "odd_channels": ("vectors", "vectors", carafe((1, 277, 30, 45), kernel=3, scale=3)),
    "flow_upsampling": ("runs_last", "runs_last", carafe((1, 2, 55, 127), 3, 8, from_logits=1)),
    "pwc_fine": ("lattice_fma", "lattice_mma", correlation((2, 32, 61, 135), (9, 9))),
    "pwc_odd": ("lattice_fma", "lattice_mma", correlation((4, 197, 45, 77), (9, 9))),
    "pwc_coarse": ("small_lattice", "small_lattice", correlation((1, 128, 7, 17), (9, 9))),
    "flownetc": (
        "lattice_band_fma",
        "lattice_band_mma",
        correlation((2, 256, 47, 99), (21, 21), shift_step=(2, 2)),
    ),
    "gwc": ("lattice_sliding", "lattice_sliding", stereo((1, 320, 24, 78), 48, 40)),
    "small_groups": ("lattice_sliding", "lattice_sliding", stereo((1, 96, 24, 78), 41, 8)),
    "stereo": ("lattice_runs_fma", "lattice_runs_mma", stereo((2, 128, 96, 95), 40, 1)),
    "raft": ("channels_last_fma", "channels_last_mma", lookup((2, 256, 46, 62), (4, 4))),
    "deep_lookup": ("channels_last_fma", "channels_last_mma", lookup((1, 523, 30, 41), (3, 3))),
    "raft_stereo": ("channels_last_fma", "channels_last_mma", lookup((1, 128, 23, 156), (0, 4))),
}


@pytest.mark.parametrize("name", CALLS)
def test_takes_its_tuned_kernel_and_matches_plain(name, dtype):
    skip_before_ampere()
    of_float32, of_halves, (op, attributes, shapes) = CALLS[name]
    inputs = [random(dtype, *shape) for shape in shapes]
    if op == "CorrLookup":
        height, width = shapes[0][2:]
        grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
        inputs[1] = grid[: shapes[1][1]].cuda() + 2 * inputs[1].float()
    bare = nodes.NodeCall(op, attributes, inputs)
    for call in (bare, nodes.with_epilogue(bare, 0)):
        expected = nodes.run_guarded(call, "plain")
        for layout in (native.CHANNELS_LAST, nodes.PADDED):
            actual = nodes.run_guarded(call, layout=layout)
            assert native.last_kernel() == (of_float32 if dtype == torch.float32 else of_halves)
            assert_matches(actual, expected, dtype, note=f"{call}, {layout}")
