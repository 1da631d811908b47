"""docs/ops.md shows each function of `trt_plugins.ops` as it is."""

import inspect
import re
from pathlib import Path

import pytest

from trt_plugins import ops

PAGE = (Path(__file__).parents[1] / "docs/ops.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_signatures_are_those_of_the_code():
    shown = re.findall(r"^ops\.(\w+)(\(.*?\))$", blocks("py"), re.DOTALL | re.MULTILINE)
    assert sorted(name for name, _ in shown) == sorted(ops.__all__)
    for name, text in shown:
        parameters = inspect.signature(getattr(ops, name)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert " ".join(text.split()) == str(bare).replace("'", '"'), name


@pytest.mark.parametrize("name", ops.__all__)
def test_each_function_has_an_example(name):
    assert f"ops.{name}(" in blocks("python")
