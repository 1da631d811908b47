"""Blocks that need a compiled extension or CuPy, on a machine that has neither."""

import subprocess
import sys
import textwrap
import types

import pytest
import torch
from support import hosts
from support.capture import ops_run_by
from support.compare import assert_matches
from torch import nn
from torch.nn import functional

import trt_plugins
from models import stock
from trt_plugins import PluginError

LOOKUPS = {"CorrLookup", "VolumeLookup"}


@pytest.fixture
def exported(tmp_path):
    """The report, and the file's result for the example."""

    def run(function, *inputs):
        path = tmp_path / "model.onnx"
        report = trt_plugins.export(hosts.Function(function), inputs, path, dynamo=False)
        return report, hosts.run_session(hosts.session(path), inputs)

    return run


@pytest.fixture
def module(monkeypatch):
    """Imports source text as a module of its own."""

    def load(source):
        loaded = types.ModuleType("upstream")
        monkeypatch.setitem(sys.modules, "upstream", loaded)
        exec(textwrap.dedent(source), vars(loaded))
        return loaded

    return load


def cupy_port(patch, step, arguments="one, two", result="total_sum / (float)sumelems"):
    """Just the statements of the kernel that say what it computes."""
    offset = "(top_channel {} %d - %d)" % (patch, patch // 2)  # noqa: UP031
    offset += "" if step == 1 else f" * {step}"
    return f"""
        import torch
        kernel_Correlation_updateOutput = '''
            s2o = {offset.replace("{}", "%")}; s2p = {offset.replace("{}", "/")};
            x2 = x1 + s2o; y2 = y1 + s2p;
            part += patch_data[idxPatchData] * rbot1[idx2];
            out = {result};
        '''
        def launch({arguments}):
            assert one.is_cuda
        def FunctionCorrelation({arguments}):
            return launch({arguments})
        class ModuleCorrelation(torch.nn.Module):
            def forward(self, {arguments}):
                return launch({arguments})
    """


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(
    ("source", "extra", "patch", "step", "stride"),
    [
        (cupy_port(9, 1), (), 9, 1, 1),
        (cupy_port(21, 2), (), 21, 2, 1),
        (cupy_port(7, "{{intStride}}", "one, two, intStride"), (2,), 7, 2, 2),
    ],
    ids=["pwcnet", "unflow", "liteflownet"],
)
def test_cupy_correlation_has_the_window_of_its_kernel(
    exported, module, as_module, source, extra, patch, step, stride
):
    port, (a, b) = module(source), torch.randn(2, 1, 4, 9, 11)
    layer = port.ModuleCorrelation()
    report, actual = exported(
        lambda a, b: (layer if as_module else port.FunctionCorrelation)(a, b, *extra), a, b
    )
    assert report.plugin_nodes == {"Correlation": 1}
    assert "unchecked, since the original cannot run here (it needs a GPU" in report.replaced[0]
    expected = stock.correlation(a, b, (patch, patch), dilation_patch=(step, step))
    assert_matches(actual, expected[..., ::stride, ::stride])


@pytest.mark.parametrize(
    ("source", "extra"),
    [
        ("def FunctionCorrelation(one, two): raise NotImplementedError", ()),
        (cupy_port(5, 1), ()),
        (cupy_port(9, 1, result="total_sum"), ()),
        (cupy_port(9, "{{intStride}}", "one, two, intStride"), (1,)),
    ],
    ids=["no kernel", "other window", "sums", "other strided window"],
)
def test_cupy_correlation_is_refused_unless_its_kernel_is_known(exported, module, source, extra):
    port = module(source)
    with pytest.raises(PluginError, match=r"kept upstream.FunctionCorrelation: .* holds no kernel"):
        exported(lambda a, b: port.FunctionCorrelation(a, b, *extra), *torch.randn(2, 1, 4, 9, 11))


def window(fmap1, fmap2, x, y, radius, rows):
    """Products with `fmap2` around (x, y), the x offset slow."""
    height, width = fmap2.shape[2:]
    planes = []
    for right in range(-radius, radius + 1):
        for down in range(-rows, rows + 1):
            grid = torch.stack([(2 * (x + right) + 1) / width, (2 * (y + down) + 1) / height], -1)
            sampled = functional.grid_sample(fmap2, grid - 1, align_corners=False)
            planes.append((fmap1 * sampled).sum(1) / fmap1.shape[1] ** 0.5)
    return torch.stack(planes, 1)


def lookup_inputs():
    return *torch.randn(2, 2, 8, 6, 10), 8 * torch.rand(2, 2, 6, 10)


ALTERNATE = """
    import torch
    {}
    class AlternateCorrBlock:
        def __init__(self, fmap1, fmap2, num_levels=2, radius=1):
            self.radius, self.first = radius, fmap1.movedim(1, 3)
            self.levels = [
                torch.nn.functional.avg_pool2d(fmap2, 2**at).movedim(1, 3) for at in range(num_levels)
            ]
        def __call__(self, coords):
            places = coords.movedim(1, 3)[:, None]
            sums = [
                alt_cuda_corr.forward(self.first, level, places / 2**at, self.radius)[0][:, 0]
                for at, level in enumerate(self.levels)
            ]
            return torch.cat(sums, 1) / {}
"""


@pytest.mark.parametrize("failed_import", ["", "alt_cuda_corr = None"])
def test_rafts_alternate_block(exported, module, failed_import):
    raft = module(ALTERNATE.format(failed_import, "self.first.shape[3] ** 0.5"))
    (a, b, coords), before = lookup_inputs(), dict(vars(raft))
    report, actual = exported(lambda a, b, at: raft.AlternateCorrBlock(a, b)(at), a, b, coords)
    assert len(report.plugin_nodes) == 1 and report.plugin_nodes.keys() <= LOOKUPS
    assert "checked against the original, with our op in place of alt_cuda" in report.replaced[0]
    assert vars(raft) == before
    levels = [(functional.avg_pool2d(b, size), *(coords / size).unbind(1)) for size in (1, 2)]
    assert_matches(actual, torch.cat([window(a, *level, 1, 1) for level in levels], 1))


def test_alternate_block_with_another_scale_is_refused(exported, module):
    raft = module(ALTERNATE.format("", "self.first.shape[3]"))
    with pytest.raises(PluginError, match=r"alt_cuda_corr.*AlternateCorrBlock: it differs from"):
        exported(lambda a, b, at: raft.AlternateCorrBlock(a, b)(at), *lookup_inputs())


def test_raft_stereos_unfinished_block_is_not_taken_for_rafts(exported):
    class AlternateCorrBlock:
        def __init__(self, fmap1, fmap2, num_levels=2, radius=1):
            raise NotImplementedError

        def __call__(self, coords):
            return self.pyramid

    def search(a, b, coords):
        return AlternateCorrBlock(a, b)(coords)

    reason = "AlternateCorrBlock: its __init__ raises NotImplementedError"
    with pytest.raises(PluginError, match=reason):
        exported(search, *lookup_inputs())
    with pytest.warns(UserWarning, match=reason), pytest.raises(NotImplementedError):
        trt_plugins.accelerate(hosts.Function(search))(*lookup_inputs())


class CorrBlockFast1D:
    def __init__(self, fmap1, fmap2, num_levels=2, radius=2):
        self.radius, self.volumes = radius, []
        for at in range(num_levels):
            level = functional.avg_pool2d(fmap2, (1, 2**at))
            self.volumes.append(
                torch.einsum("ncyx,ncyz->nyxz", fmap1, level) / level.shape[1] ** 0.5
            )

    def __call__(self, coords):
        windows = [
            corr_sampler.forward(volume, coords[:, :1] / 2**at, self.radius)[0]  # noqa: F821
            for at, volume in enumerate(self.volumes)
        ]
        return torch.cat(windows, 1)


class PytorchAlternateCorrBlock1D:
    def __init__(self, fmap1, fmap2, num_levels=2, radius=2):
        self.fmap1, self.fmap2, self.num_levels, self.radius = fmap1, fmap2, num_levels, radius

    def __call__(self, coords):
        (x, y), windows = coords.unbind(1), []
        for at in range(self.num_levels):
            level = functional.avg_pool2d(self.fmap2, (1, 2**at))
            windows.append(window(self.fmap1, level, x / 2**at, y, self.radius, 0))
        return torch.cat(windows, 1)


def test_raft_stereos_fast_block(exported):
    a, b, coords = lookup_inputs()
    report, actual = exported(lambda a, b, at: CorrBlockFast1D(a, b)(at), a, b, coords)
    assert "with our op in place of corr_sampler" in report.replaced[0]
    coords[:, 1] = torch.arange(6)[:, None]
    expected = PytorchAlternateCorrBlock1D(a, b)(coords)
    assert_matches(actual, expected)
    model = trt_plugins.accelerate(hosts.Function(lambda a, b, at: CorrBlockFast1D(a, b)(at)))
    assert_matches(model(a, b, coords), expected)
    assert ops_run_by(model, a, b, coords).keys() <= LOOKUPS


def test_raft_stereos_alternate_block_searches_the_row_that_it_is_given(exported):
    a, b, coords = lookup_inputs()
    report, actual = exported(lambda a, b, at: PytorchAlternateCorrBlock1D(a, b)(at), a, b, coords)
    assert report.plugin_nodes == {"CorrLookup": 2}
    assert_matches(actual, PytorchAlternateCorrBlock1D(a, b)(coords))


def iter_translated_spatial_correlation_sample(
    input1, input2, flow=None, coords=None, kernel_size=1, patch_size=1, stride=1
):
    if coords is None:
        y, x = torch.meshgrid(*map(torch.arange, flow.shape[2:]), indexing="ij")
        coords = flow + torch.stack([x, y])
    sums = window(input1, input2, *coords.unbind(1), patch_size // 2, patch_size // 2)
    sums = sums.unflatten(1, (patch_size, patch_size)).transpose(1, 2) * input1.shape[1] ** 0.5
    return sums[..., ::stride, ::stride]


@pytest.mark.parametrize(("name", "stride"), [("flow", 1), ("coords", 1), ("coords", 2)])
def test_ptlflows_stand_in_for_rafts_extension(exported, name, stride):
    def search(a, b, places):
        settings = {name: places, "patch_size": 3, "stride": stride}
        return iter_translated_spatial_correlation_sample(a, b, **settings)

    inputs = lookup_inputs()
    report, actual = exported(search, *inputs)
    assert len(report.replaced) == (stride == 1)
    assert_matches(actual, search(*inputs))


@pytest.mark.parametrize("mode", ["top", "bottom", "left", "right"])
def test_cornernets_pools(exported, mode):
    def forward(self, x):
        raise ImportError(f"No module named '{mode}_pool'")

    pool = type(f"{mode.title()}Pool", (nn.Module,), {"forward": forward})()
    x = torch.randn(1, 2, 5, 6)
    report, actual = exported(lambda x: pool(x), x)
    assert report.plugin_nodes == {"CornerPool": 1}
    assert_matches(actual, stock.corner_pool(x, mode))


def test_stand_ins_are_a_last_resort(tmp_path):
    (tmp_path / "built").mkdir()
    (tmp_path / "built/left_pool.py").write_text("is_real = True")
    (tmp_path / "port.py").write_text(
        "import cupy\n"
        "kernel_Correlation_updateOutput = ''\n"
        "@cupy.memoize(for_each_device=True)\n"
        "def launch(): return cupy.RawKernel()"
    )
    script = """
import importlib.util, sys, torch, trt_plugins
has_cupy = importlib.util.find_spec("cupy")
trt_plugins.compat.install()
sys.path.append("built")
import corr_sampler, left_pool, top_pool
assert left_pool.is_real is True

x = torch.tensor([1.0, 3, 2]).view(1, 1, 3, 1)
assert top_pool.forward(x)[0].flatten().tolist() == [3, 3, 2]
assert top_pool.backward(x, torch.ones_like(x))[0].flatten().tolist() == [0, 2, 1]
volume, at = torch.tensor([[[[2.0, 4, 8, 16]]]]), torch.full((1, 1, 1, 1), 0.5)
assert corr_sampler.forward(volume, at, 1)[0].flatten().tolist() == [1, 3, 6]
assert corr_sampler.backward(volume, at, torch.ones(1, 3, 1, 1), 1)[0].flatten().tolist() == [1, 1, 0.5, 0]

assert not importlib.util.find_spec("alt_cuda_corr")
if not has_cupy:
    assert not importlib.util.find_spec("cupy")
    import port
    assert not isinstance(x, port.cupy.ndarray)
    assert not importlib.util.find_spec("cupy")
    try:
        port.launch()
    except trt_plugins.PluginError as error:
        assert "cupy.RawKernel needs a compiled package" in str(error)
    else:
        sys.exit("the stand-in launched a kernel")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
