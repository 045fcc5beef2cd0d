"""What the manual points at exists."""

import functools
import re
import subprocess

import pytest

from tests.docs.manual import PAGES, ROOT, commands, every_page, prose


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    targets = [link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", text)]
    return [
        ((page.parent / file).resolve() if file else page, anchor)
        for file, _, anchor in targets
        if "://" not in file
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert not {page for page in PAGES if page.parent.name == "docs"} - listed


@every_page
def test_paths_modules_and_make_targets_exist(page):
    text = "\n".join(commands(page))
    folders = "bench|deploy|examples|include|python|scripts|src|tests"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[a-z0-9_./-]*(?![\w*{{])", text)
    modules = re.findall(r"-m ((?:bench|examples|tests)[\w.]*)", text)
    paths += [module.replace(".", "/") for module in modules]
    assert not [path for path in paths if not any(ROOT.glob(path.rstrip("/") + "*"))]
    for target in set(re.findall(r"\bmake ([a-z-]+)", text)):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)


@pytest.fixture(scope="module")
def flags_of(sluice_command):
    @functools.cache
    def flags(subcommand):
        usage = subprocess.check_output([*sluice_command, subcommand, "--help"], text=True)
        assert f"sluice {subcommand} " in usage
        return set(re.findall(r"--[a-z-]+", usage))

    return flags


@every_page
def test_subcommands_take_the_flags_shown(page, flags_of):
    for command in commands(page):
        for subcommand, rest in re.findall(r"(?:^|bin/|&& )sluice (\w+)([^&|]*)", command):
            given = re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])
            assert not set(given) - flags_of(subcommand), command
