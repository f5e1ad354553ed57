"""The troubleshooting page quotes messages that the package has."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "troubleshooting.md"
SOURCES = [ROOT / "setup.py", *sorted(ROOT.glob("sgdhess_fused/**/*.py"))]


def text(path):
    return path.read_text(encoding="utf-8")


def strings(source):
    """The literals of `source`, without its docstrings.

    The parser joins adjacent literals, and cuts an f-string into the runs between its fields.
    """
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]


def quoted_items(page):
    """For each item about our own messages, the fragments that open it."""
    section = page.split("## Our messages\n")[1].split("\n## ")[0]
    openings = re.findall(r"^- ((?:`[^`]+`(?:,\s+)?)*)", section, flags=re.MULTILINE)
    return [re.findall(r"`([^`]+)`", opening) for opening in openings]


def unknown_fragments(page, sources):
    literals = [literal for source in sources for literal in strings(source)]
    fragments = [fragment for item in quoted_items(page) for fragment in item]
    return [f for f in fragments if not any(f in literal for literal in literals)]


def test_every_quoted_fragment_is_in_the_source():
    assert unknown_fragments(text(PAGE), map(text, SOURCES)) == []


def test_every_item_quotes_a_fragment():
    items = quoted_items(text(PAGE))
    assert items
    assert all(items)


SAMPLE = '''
def check(name):
    """In a docstring."""
    # In a comment.
    raise ValueError("Split over " f"two lines, {name} is " "wrong.")
'''


@pytest.mark.parametrize(
    ("fragment", "is_known"),
    [
        ("Split over two lines", True),
        ("is wrong.", True),
        ("Split over three lines", False),
        ("lines, {name} is", False),
        ("lines,  is", False),
        ("In a docstring", False),
        ("In a comment", False),
    ],
)
def test_a_fragment_counts_only_as_a_user_would_see_it(fragment, is_known):
    page = f"## Our messages\n\n- `Split`, `{fragment}`: use `other`.\n"
    assert unknown_fragments(page, [SAMPLE]) == ([] if is_known else [fragment])
