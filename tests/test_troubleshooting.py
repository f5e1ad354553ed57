"""The troubleshooting page quotes messages that the package has, and links to real sections."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "troubleshooting.md"
SOURCES = [ROOT / "setup.py", *sorted(ROOT.glob("sgdhess_fused/**/*.py"))]
NOT_OUR_MESSAGES = {"Messages from torch", "Symptoms without a message"}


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


def quoted_rows(page):
    """For each row of our own messages, the fragments in its first cell."""
    rows = []
    for section in re.split(r"^## ", page, flags=re.MULTILINE)[1:]:
        title, *lines = section.splitlines()
        if title not in NOT_OUR_MESSAGES:
            cells = [line.split("|")[1].strip() for line in lines if line.startswith("|")]
            rows += [re.findall(r"`([^`]+)`", c) for c in cells if c not in ("Message", "---")]
    return rows


def unknown_fragments(page, sources):
    literals = [literal for source in sources for literal in strings(source)]
    fragments = [fragment for row in quoted_rows(page) for fragment in row]
    return [f for f in fragments if not any(f in literal for literal in literals)]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page, flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.+)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_quoted_fragment_is_in_the_source():
    assert unknown_fragments(text(PAGE), map(text, SOURCES)) == []


def test_every_row_quotes_a_fragment():
    rows = quoted_rows(text(PAGE))
    assert rows
    assert all(rows)


def test_linked_sections_exist():
    links = re.findall(r"\]\(([\w-]+\.md)#([^)]+)\)", text(PAGE))
    assert links
    assert [(f, a) for f, a in links if a not in anchors(text(PAGE.parent / f))] == []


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
    page = f"## Models\n\n| Message | Cause |\n|---|---|\n| `Split`, `{fragment}` | `other` |\n"
    assert unknown_fragments(page, [SAMPLE]) == ([] if is_known else [fragment])
