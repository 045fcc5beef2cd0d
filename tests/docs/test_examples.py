"""Runs each page's examples in order, in an empty folder.

Of a shell block only the `sluice` commands run: the others build, install or administer.
"""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.docs import samples
from tests.docs.manual import PAGES, ROOT, blocks, every_page

EXEMPT = re.compile(
    r"cuda|sluice\.client|sluice (agent|doctor|pause|resume)|# needs", re.IGNORECASE
)


def make_files(code):
    for name in re.findall(r"[\w.]+", code):
        if name in samples.FILES and not Path(name).exists():
            samples.save(name, samples.FILES[name]())


def run_python(code, variables):
    program = compile(code, "example", "exec")
    if EXEMPT.search(code):
        return
    for name in re.findall(r"\w+", code):
        if name in samples.VARIABLES and name not in variables:
            variables[name] = samples.VARIABLES[name]()
    exec(program, variables)


def run_shell(code, cli):
    for line in code.replace("\\\n", "").splitlines():
        for command in [] if EXEMPT.search(line) else line.partition(" #")[0].split("&&"):
            if match := re.match(r"\s*(?:\w+=\S* +)*sluice ([^>|]*)", command):
                arguments = shlex.split(match[1])
                if "--" in arguments:
                    arguments[arguments.index("--") + 1 :] = ["true"]
                result = cli(*arguments, timeout=120)
                assert result.returncode == 0, f"{command}\n{result.stderr}"


@every_page
def test_examples_run(page, cli, tmp_path, monkeypatch):
    if page.name == "deploying.md":
        pytest.skip("its Python example compiles two models into one folder")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLUICE_STATE_DIR", str(tmp_path / "state"))
    samples.PREPARATIONS.get(page.name, lambda: None)()
    variables = {}
    for language, file, code in blocks(page):
        make_files(code)
        if file:
            Path(file).write_text(code)
        if language == "sh":
            run_shell(code, cli)
        elif language == "python":
            run_python(code, variables)
        elif language in ("json", "yaml"):
            assert (json.loads if language == "json" else yaml.safe_load)(code)


def test_the_uses_of_the_cpp_api_compile():
    examples = [block.code for page in PAGES for block in blocks(page) if block.language == "cpp"]
    bodies = [re.sub(r"#include.*", "", code) for code in examples if "sluice::" in code]
    assert bodies
    source = [f"#include <{header}>" for header in ROOT.glob("include/sluice/*.h")]
    source += [f"void example{number}() {{ {body} }}" for number, body in enumerate(bodies)]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-I", ROOT / "include", "-xc++", "-"]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
