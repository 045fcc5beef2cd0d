"""The report's data, and the page in a real browser where Chromium is installed."""

import html
import json
import re
import shutil
import subprocess

import pytest

from sluice.simulator import Simulator

NAME = '</script><img src=x onerror="document.title=1">&'

# Uses the page as a reader would, and leaves what it saw for the test to find.
VISIT = """<script>
const inked = (canvas) => canvas.getContext("2d")
    .getImageData(0, 0, canvas.width, canvas.height).data.filter((v, i) => i % 4 == 3 && v).length;
const names = () => [...$("layers").tBodies[0].rows].map((row) => row.cells[0].textContent);
const seen = {title: document.title, ink: [...document.querySelectorAll("canvas")].map(inked)};
seen.rows = names();
document.querySelectorAll("th")[2].click();
document.querySelectorAll("th")[2].click();
seen.rising = names();
const box = $("timeline").getBoundingClientRect();
$("timeline").dispatchEvent(new PointerEvent(
    "pointermove", {clientX: box.left + xOf(910, plotWidth()), clientY: box.top + 10}));
seen.tip = $("tip").textContent;
document.querySelector("tbody tr").click();
seen.zoomed = view.span;
document.body.append(element("pre", {id: "seen"}, JSON.stringify({...seen, errors})));
</script>"""
CATCH = "<script>const errors = []; onerror = (message) => errors.push(message)</script>"


@pytest.fixture
def page(entries, write_queue):
    entries[3]["layer_id"] = NAME
    return Simulator(write_queue(entries), "reference").report()


def test_holds_the_run_and_needs_nothing_else(page):
    assert not re.search(r"https?:|<img|@import", page)
    (run,) = json.loads(re.search('application/json">(.*?)</script>', page, re.S)[1])["runs"]
    layers = [(layer["name"], layer["cycles"], layer["bound"]) for layer in run["layers"][:2]]
    assert layers == [("fc", 924, "DRAM"), (NAME, 384, "DRAM")]
    # The input lives until the product ends, and the output from its start.
    assert run["spm_bytes"][0] == [2048] * 924 + [0] * 384
    assert run["spm_bytes"][2] == [0] * 896 + [1536] * 412


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")
def test_works_in_a_browser(page, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(page.replace("<style>", CATCH + "<style>") + VISIT)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        path.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom, re.S)[1]))

    assert seen["errors"] == []
    assert seen["title"] == "one_tile on reference"
    assert len(seen["ink"]) == 3 and min(seen["ink"]) > 2000
    assert (seen["rows"], seen["rising"]) == (["fc", NAME], [NAME, "fc"])
    assert "TE_GEMM_TILE, entry 2" in seen["tip"]
    assert seen["zoomed"] == pytest.approx(384 * 1.1)
