"""`sluice simulate` on plain CMDQ 1.0 files, as another compiler would write them."""

import json

import pytest

import sluice


@pytest.fixture
def simulate(cli, write_queue):
    return lambda entries, *flags: cli(
        "simulate", write_queue(entries), "--hw", "reference", "--json", *flags
    )


def test_times_the_formats_complete_queue(simulate, entries):
    figures = json.loads(simulate(entries).stdout)
    assert figures["cycles_total"] == 1308
    assert figures["roofline_cycles"] is None
    assert figures["macs"] == 32 * 48 * 64
    assert (figures["dram_bytes_read"], figures["dram_bytes_write"]) == (3584, 1536)


def test_prints_figures_for_people(cli, write_queue, entries):
    assert "1,308 on reference" in cli("simulate", write_queue(entries), "--hw", "reference").stdout


def test_reads_a_hardware_file_as_windows_saves_it(cli, write_queue, entries, tmp_path):
    hardware = tmp_path / "fast.yaml"
    hardware.write_bytes("base: reference\r\ndma:\r\n  dram_burst_cycles: 4\r\n".encode("utf-16"))
    done = cli("simulate", write_queue(entries), "--hw", hardware, "--json")
    assert json.loads(done.stdout)["cycles_total"] == 640 + 28


def test_takes_the_formats_optional_fields(simulate, entries):
    entries[0] |= {"opcode": "DMA_PREFETCH_TILE", "stride_bytes": 64, "deps_after": [2]}
    entries[1] |= {"stride_bytes": None, "debug": {"comment": "w"}, "reserved_0": 0}
    entries[2] |= {"opcode": "TE_MATMUL_TILE", "tile_id": "fc.0"}
    del entries[3]["id"], entries[3]["layer_id"]
    assert json.loads(simulate(entries).stdout)["cycles_total"] == 1308


@pytest.mark.parametrize(
    ("index", "change", "words"),
    [
        (2, {"deps_before": [0]}, ["read-after-write", "entry 2 ", "entry 1 "]),
        (2, {"deps_before": [0, 1, 9]}, ["entry 2 ", "entry 9"]),
        (2, {"deps_after": [9]}, ["cmdq[2].deps_after", "9"]),
        (2, {"te_id": 2}, ["entry 2 ", "te_id"]),
        (2, {"m": None}, ["cmdq[2].m"]),
        (2, {"qbits_weight": 32}, ["entry 2 ", "qbits_weight"]),
        (2, {"opcode": "TE_MAGIC_TILE"}, ["cmdq[2].opcode", "TE_MAGIC_TILE"]),
        (1, {"qbits": 3}, ["cmdq[1].qbits", "3"]),
        (1, {"num_elements": 0}, ["cmdq[1].num_elements"]),
        (1, {"dram_addr": -1}, ["cmdq[1].dram_addr"]),
        (1, {"spm_bank": -2}, ["cmdq[1].spm_bank"]),
        (1, {"spm_offset": 262000}, ["entry 1 ", "262144"]),
        (1, {"id": 7}, ["cmdq[1].id"]),
    ],
)
def test_refuses_a_bad_entry_by_name(simulate, entries, index, change, words):
    entries[index] |= change
    done = simulate(entries)
    assert done.returncode == 2
    assert [word for word in words if word not in done.stderr] == [], done.stderr


def test_refuses_a_newer_format_before_its_entries(cli, write_queue):
    done = cli("simulate", write_queue([{"opcode": "NEW"}], version="2.0"))
    assert (done.returncode, "newer" in done.stderr) == (2, True)


def test_a_file_in_another_encoding_is_an_input_error(tmp_path):
    (tmp_path / "queue.json").write_bytes('{"cmdq": [], "note": "café"}'.encode("cp1252"))
    with pytest.raises(sluice.InputError, match="UTF-8"):
        sluice.simulator.Simulator(tmp_path / "queue.json")


def test_says_that_a_model_must_be_compiled_first(cli):
    assert "`sluice compile`" in cli("simulate", "model.onnx").stderr


def test_says_that_a_queue_alone_has_no_values(simulate, entries, tmp_path):
    done = simulate(entries, "--output", tmp_path / "out")
    assert (done.returncode, "constants.bin" in done.stderr) == (2, True)


def test_orders_a_plain_cache_by_head_and_token(simulate):
    head = {"layer_id": "attn", "head_id": 3, "kv_kind": "k", "qbits_kv": 4, "spm_offset": 0}
    tokens = {"t_start": 0, "t_len": 8, "d_start": 0, "d_len": 64}
    append = {"opcode": "KV_STORE_TILE", "dram_base_addr": 0, "t_start": 7, "t_len": 1}
    load = {"opcode": "KV_LOAD_TILE", "kv_range_desc": tokens}
    queue = [
        {**head, **entry, "spm_bank": i, "deps_before": []}
        for i, entry in enumerate([append, load])
    ]
    assert "token 7 of the KV cache" in simulate(queue).stderr
    queue[1]["deps_before"] = [0]
    assert json.loads(simulate(queue).stdout)["kv_cache"] == {
        "bytes_read": 256,
        "bytes_written": 32,
    }


def test_one_trace_serves_perfetto_and_the_format(simulate, entries, tmp_path):
    simulate(entries, "--trace", tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    spans = [(0, 512), (512, 896), (896, 924), (924, 1308)]

    assert next(iter(trace)) == "traceEvents"
    slices = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert [(event["ts"], event["ts"] + event["dur"]) for event in slices] == spans

    events = [event for event in trace["timeline_events"] if event["type"] == "ENGINE_EVENT"]
    assert [(event["start_cycle"], event["end_cycle"]) for event in events] == spans
    assert [event["engine"] for event in events] == ["DMA", "DMA", "TE", "DMA"]
    assert events[2]["details"].items() >= {"m": 32, "macs": 32 * 48 * 64}.items()
    assert sum(sample["dram_read_bytes"] for sample in trace["bandwidth_samples"]) == 3584
    assert trace["summary_metrics"]["te"]["per_engine"][0]["active_cycles"] == 28
    assert trace["summary_metrics"]["dma"]["utilization"] == pytest.approx(1280 / 1308)
    assert trace["config_snapshot"]["npu"] == {"num_te": 2, "num_ve": 2, "num_dma": 1}


def test_writes_json_lines(simulate, entries, tmp_path):
    simulate(entries, "--trace", tmp_path / "trace.jsonl")
    header, *events, summary = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    assert header["run_metadata"]["model_name"] == "one_tile"
    assert sum(event["type"] == "ENGINE_EVENT" for event in events) == 4
    assert summary["summary_metrics"]["cycles_total"] == 1308
