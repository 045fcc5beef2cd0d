import csv
import json
from xml.etree import ElementTree

import onnx
import pytest

from bench.npu.networks import Network


@pytest.fixture
def model(tmp_path):
    net = Network()
    product = net.MatMul(net.input("x", [512, 256]), net.weights(256, 256))
    onnx.save(net.model(y=product), tmp_path / "<fc>.onnx")  # The plot's title must escape it.
    return tmp_path / "<fc>.onnx"


def rows_of(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


def test_gives_what_compile_and_simulate_give(cli, model, tmp_path):
    done = cli("sweep", model, "--vary", "num_te=1,2", "--vary", "weight=8,4", "-o", tmp_path)
    assert "[4/4] num_te=2, weight=4" in done.stderr
    cycles = {(row["num_te"], row["weight"]): int(row["cycles_total"]) for row in rows_of(tmp_path)}
    assert list(cycles) == [("1", "8"), ("1", "4"), ("2", "8"), ("2", "4")]
    assert cycles["1", "8"] > cycles["2", "8"]

    cli("compile", model, "--target", "npu", "-o", tmp_path / "npu")
    assert (
        json.loads(cli("simulate", tmp_path / "npu", "--json").stdout)["cycles_total"]
        == cycles["2", "8"]
    )
    marks = ElementTree.parse(tmp_path / "sweep.svg").findall(".//{*}circle/{*}title")
    assert sorted(int(mark.text.split()[0]) for mark in marks) == sorted(cycles.values())


def test_memory_that_buys_nothing_is_off_the_frontier(cli, model, tmp_path):
    cli("sweep", model, "--vary", "num_te=1,2", "--vary", "num_banks=8,64", "-o", tmp_path)
    rows = rows_of(tmp_path)
    measures = [[float(row[k]) for k in ("milliseconds", "energy_uj", "area_mm2")] for row in rows]
    beaten = [any(b != a and all(map(float.__le__, b, a)) for b in measures) for a in measures]
    assert [row["on_frontier"] == "0" for row in rows] == beaten
    assert set(beaten) == {False, True}
    squares = ElementTree.parse(tmp_path / "sweep.svg").findall(".//{*}rect[{*}title]")
    assert [square.get("fill-opacity") == "0" for square in squares] == beaten


def test_records_a_design_that_fails_and_goes_on(cli, model, tmp_path):
    assert (
        cli("sweep", model, "--vary", "widths.weight=[2,4],[4,8]", "-o", tmp_path).returncode == 0
    )
    narrow, wide = rows_of(tmp_path)
    assert (narrow["widths.weight"], narrow["cycles_total"], wide["error"]) == ("[2,4]", "", "")
    assert "8" in narrow["error"]


@pytest.mark.parametrize(
    ("vary", "word"),
    [
        ("num_tes=1", "'num_te'"),
        ("num_te=1,0", "num_te"),
        ("num_te", "KEY=A,B,C"),
        ("weight=5", "5"),
    ],
)
def test_refuses_a_bad_axis_before_any_work(cli, model, tmp_path, vary, word):
    done = cli("sweep", model, "--vary", vary, "-o", tmp_path / "out")
    assert (done.returncode, word in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()
