"""The Python examples of the manual's pages on the API run, each page as one program."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    ("api", "numpy"),
    ("torch", "torch"),
    ("jax", "jax"),
    pytest.param("frameworks", "cupy", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("page", "framework"), PAGES)
def test_the_examples_run(page, framework):
    pytest.importorskip(framework)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
