"""The manual: its examples run and print what it shows. `support/docs.py` says which blocks run."""

import re
import shlex
from collections import Counter
from functools import partial

import onnx
import pytest
import torch
from support import docs

from examples.train import endpoint_error
from trt_plugins import cli, native

GUIDES = ["walkthrough.md", "yolo.md", "flow-and-stereo.md", "int8.md"]
# int8.md has a test of its own below, and yolo.md one in full/test_guides.py.
EXAMPLES = [
    page
    for page in docs.PAGES
    if page.name not in ("int8.md", "yolo.md")
    and any(block.language in ("python", "console") for block in docs.blocks_of(page.read_text()))
]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    docs.run(page.read_text(), tmp_path)


def test_int8_costs_the_accuracy_that_its_page_says(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    # The page trains its model, and training magnifies the rounding of each processor.
    names = docs.run((docs.ROOT / "docs/int8.md").read_text(), tmp_path, margin=0.015)
    before, after = (endpoint_error(flow, names["truth"]) for flow in names["flows"].values())
    assert after <= 1.02 * before
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "flow_int8.onnx").graph.node)
    assert kinds["QuantizeLinear"] >= kinds["Conv"] > 0
    assert kinds["Correlation"] == kinds["Deconv"] == kinds["Carafe"] == 1


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_says_why_a_block_is_not_run(name):
    for block in docs.blocks_of((docs.ROOT / "docs" / name).read_text()):
        if block.language not in ("python", "text", "console"):
            assert re.search(r"<!-- (not run|run by \S+): .+ -->\n$", block.lead), block.code


@pytest.mark.parametrize(
    "page",
    [
        "```python\nprint('2 Carafe')\n```\n\n```text\n1 Carafe\n```\n",
        "```python\nprint('error 0.30')\n```\n\n```text\nerror 0.25\n```\n",
        "```python\nprint('error 3e-03')\n```\n\n```text\nerror 3e-07\n```\n",
        "```console\n$ echo OK; echo FAILED\nOK\n```\n",
        "```console\n$ echo OK; false\nOK\n```\n",
    ],
    ids=["count", "figure", "rounding", "line", "status"],
)
def test_a_page_that_shows_other_output_fails(page, tmp_path):
    with pytest.raises(AssertionError):
        docs.run(page, tmp_path)


def test_commands_that_are_not_run_have_real_options(monkeypatch):
    for module in vars(cli).values():
        if hasattr(module, "add_arguments"):
            monkeypatch.setattr(module, "run", lambda parsed: 0)
    lines = [
        line
        for page in docs.PAGES
        for block in docs.blocks_of(page.read_text())
        if block.language == "sh"
        for line in re.findall(r"^trt-plugins (.*)", block.code.replace("\\\n", ""), re.MULTILINE)
    ]
    assert lines
    for line in lines:
        assert cli.main(shlex.split(line, comments=True)) == 0


def test_reference_page_lists_every_attribute():
    page = (docs.ROOT / "docs/ops.md").read_text()
    for op in (op for op in native.op_table().values() if op.deployed):
        assert all(
            f"`{name}`" in page for name in [op.name, *(spec.name for spec in op.attributes)]
        ), op.name


def prose_of(page):
    return docs.FENCE.sub("", page.read_text())


def links_of(page):
    """The relative ones, as the file and the anchor."""
    for target in re.findall(
        r"\]\((?!\w+://)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))
    ):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in links_of(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors_of(path), f"{path.name}#{anchor}"


def test_readme_lists_every_page():
    readme, *pages = docs.PAGES
    table = readme.read_text().partition("## Documentation")[2]
    assert [page.name for page in pages if f"](docs/{page.name})" not in table] == []
