"""Runs the manual's examples: each page's Python blocks, in order, as one script in an empty directory.

A block with `title="name"` is first written to that file. A fragment is fenced as `py`, and skipped.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r'^```(?P<language>\w*)(?: +title="(?P<file>[^"]+)")?.*\n(?P<code>(?s:.*?))^```$', re.MULTILINE
)
LINK = re.compile(r"\]\((?![a-z]+:|#)([^)#\s]+)")


def extract_examples(page):
    """Return the page's files and its script, which keeps the page's line numbers."""
    text, files, script = page.read_text(encoding="utf-8"), {}, ""
    for block in BLOCK.finditer(text):
        if block["file"]:
            files[block["file"]] = block["code"]
        elif block["language"] == "python":
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n")) + block["code"]
    return files, script


def get_page_name(page):
    return str(page.relative_to(PROJECT))


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)[1]], ids=get_page_name)
def test_doc_examples_run(page, tmp_path):
    files, script = extract_examples(page)
    for name, content in {**files, "example.py": script}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_doc_links_resolve(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []
