"""The Python examples of the manual's pages on the API run, each page as one program."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
README = DOCS.parent / "README.md"
PAGES = [
    ("api", "numpy"),
    ("torch", "torch"),
    ("jax", "jax"),
    pytest.param("frameworks", "cupy", marks=pytest.mark.gpu),
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(("page", "framework"), PAGES)
def test_the_examples_run(page, framework):
    pytest.importorskip(framework)
    blocks = examples(DOCS / f"{page}.md")
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("framework", ["torch", "jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_the_readmes_example_runs(framework):
    pytest.importorskip(framework)
    (block,) = (text for text in examples(README) if text.startswith(f"import {framework}"))
    exec(block, {})


def test_links_lead_to_files():
    broken = [
        f"{page.name}: {link}"
        for page in (README, *DOCS.glob("*.md"))
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        if not (page.parent / link).exists()
    ]
    assert not broken
