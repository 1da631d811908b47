"""docs/adding-an-op.md fits today's files. tests/full/test_adding_an_op.py builds what it adds."""

from support import tutorial


def test_every_block_of_code_applies():
    blocks = sum(tutorial.PAGE.count(f"```{language}\n") for language in ("cpp", "py", "diff"))
    assert len(tutorial.files()) == blocks > 0
