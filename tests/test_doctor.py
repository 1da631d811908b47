"""`doctor` reaches every kernel, and fails when one is wrong."""

import re

import pytest
from support.gpu_kernels import skip_before_ampere

from trt_plugins import native
from trt_plugins.cli import doctor, main
from trt_plugins.runtime import kernel_checks, runtimes


@pytest.fixture
def only_corner_pooling(monkeypatch):
    table = {"CornerPool": native.op_table()["CornerPool"]}
    monkeypatch.setattr(native, "op_table", lambda: table)


def test_every_runtime_gets_every_op_type_and_layout(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    # Eleven ops in three types and two layouts, and two ops that have neither.
    assert report.count(" 68 of 68 checks match") == list(runtimes.survey().values()).count(None)
    assert "27 of 27 tuned kernels" in report and report.endswith("\nOK\n")


def test_every_tuned_kernel_runs_in_each_of_its_layouts(device):
    on_gpu = device == "cuda"
    if on_gpu:
        skip_before_ampere()
    checks = list(kernel_checks.run_checks(on_gpu))
    assert [str(check) for check in checks if check.problem] == []
    for op, kernel in kernel_checks.tuned_kernels(on_gpu):
        own = [check for check in checks if (check.op, check.kernel) == (op, kernel)]
        is_last = kernel in native.op_table()[op].channels_last_kernels
        layouts = {"channels-last", "padded channels-last"} if is_last else {"row-major"}
        assert {check.layout for check in own} == layouts, (op, kernel)
        types = {check.dtype for check in own}
        assert ("float16" in types) == ("bfloat16" in types), (op, kernel)


@pytest.mark.parametrize("fault", ["writes nothing", "runs the wrong direction"])
def test_a_wrong_kernel_is_named(fault, only_corner_pooling, monkeypatch, capsys):
    plan = native.Plan

    def faulty(node, inputs, cuda, kernel, *rest):
        if kernel == "scan" and fault == "runs the wrong direction":
            node = native.Node("CornerPool", {"mode": "right"})
        made = plan(node, inputs, cuda, kernel, *rest)
        if kernel == "scan" and fault == "writes nothing":
            made.run = lambda *_, **__: None
        return made

    monkeypatch.setattr(native, "Plan", faulty)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert set(re.findall(r"FAILED CornerPool's kernel (\w+) in .*MISMATCH", report)) == {"scan"}
    assert "kernel scan in bfloat16, row-major, on [(1, 4, 12, 16)], {'mode': 'left'" in report
    assert report.endswith("paste everything above.\n")


def test_the_cure_is_named_and_the_report_stays_short(monkeypatch, capsys):
    def failing(*_):
        raise RuntimeError(
            "Carafe: CUDA could not launch a kernel: no kernel image (cudaErrorNoKernelImageForDevice)"
        )

    monkeypatch.setattr(runtimes, "load", failing)
    monkeypatch.setattr(kernel_checks, "run_checks", lambda on_gpu: [])
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "CUDAARCHS=native" in report and "... and 58 more" in report
    assert "NVIDIA_TF32_OVERRIDE=1" in report
    assert "Upgrade the driver" in doctor.explain(
        "CUDA could not find a device (cudaErrorInsufficientDriver)"
    )
