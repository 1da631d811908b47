"""Reads the code out of docs/adding-an-op.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/adding-an-op.md").read_text()


def edited(text, diff):
    """A diff on that page only adds lines, and its other lines must match one place."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        assert text.count(f"\n{before}") == 1, f"the page's context is out of date: {before}"
        text = text.replace(f"\n{before}", "\n" + "".join(line[1:] for line in lines))
    return text


def files():
    """What each file holds once a reader has followed the page."""
    steps = re.findall(
        r"^(Create|Edit) `(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE
    )
    return {
        path: code if verb == "Create" else edited((ROOT / path).read_text(), code)
        for verb, path, code in steps
    }
