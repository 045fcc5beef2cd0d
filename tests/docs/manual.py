"""Reads the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
FENCED = re.compile(r"^```(\w*) *(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Block(NamedTuple):
    language: str
    file: str  # A fence may name one after the language, for later examples to read.
    code: str


def blocks(page):
    return [Block(*fields) for fields in FENCED.findall(page.read_text())]


def prose(page):
    return FENCED.sub("", page.read_text())


def commands(page):
    """What looks like a command: the lines of shell blocks, and all code within prose."""
    shell = [block.code for block in blocks(page) if block.language == "sh"]
    lines = "".join(shell).replace("\\\n", "").splitlines()
    return [line.partition(" #")[0] for line in lines] + re.findall(r"`([^`]+)`", prose(page))
