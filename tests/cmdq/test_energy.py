import json

import pytest

from bench.npu.networks import encoder, llama
from sluice.npu import OfflineCompiler, Simulator


def test_prices_one_tile_from_the_table(cli, write_queue, entries):
    figures = json.loads(cli("simulate", write_queue(entries), "--json").stdout)
    moved = 2048 + 1536 + 1536  # Each byte crosses SPM twice.
    expected = {
        "te_uj": 32 * 48 * 64 * (0.2 / 2 + 0.1) / 1e6,
        "ve_uj": 0,
        "spm_uj": 2 * moved * 1.25 * (256 / 8) ** 0.5 / 1e6,
        "dram_uj": moved * 160 / 1e6,
        "leakage_uj": 0,
    }
    assert figures["energy"] == pytest.approx(expected)
    assert figures["energy_uj"] == pytest.approx(sum(expected.values()))
    assert figures["energy_joules"] == pytest.approx(figures["energy_uj"] / 1e6)
    assert figures["area_mm2"] == pytest.approx((8192 * 419 + 128 * 11884 + 2**21 * 2.768) / 1e6)


def test_a_file_sets_the_table(cli, write_queue, entries, tmp_path):
    table = "energy: {dram_pj_per_byte: 0, leakage_mw_per_mm2: 3}\narea: {mac_um2: 0.5}"
    (tmp_path / "hw.yaml").write_text(table)
    done = cli("simulate", write_queue(entries), "--json", "--hw", tmp_path / "hw.yaml")
    figures = json.loads(done.stdout)
    assert figures["energy"]["dram_uj"] == 0
    assert figures["area"]["te_mm2"] == pytest.approx(8192 * 0.5 / 1e6)
    leaked = 3 * figures["area_mm2"] * figures["milliseconds"]
    assert figures["energy"]["leakage_uj"] == pytest.approx(leaked)


@pytest.mark.parametrize("decodes", [False, True])
def test_layers_add_up_to_the_run(tmp_path, decodes):
    model = llama() if decodes else encoder(16, 32, 2)
    OfflineCompiler.compile(model, {"leakage_mw_per_mm2": 1}).save(tmp_path)
    figures = Simulator(tmp_path).figures([1, 2, 3] if decodes else None, 3)
    for key in ("energy_uj", "cycles_total", "macs", "dram_bytes_read"):
        assert sum(layer[key] for layer in figures["layers"]) == pytest.approx(figures[key])
    assert min(figures["energy"].values()) > 0
