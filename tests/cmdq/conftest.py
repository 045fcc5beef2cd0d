import json

import pytest


def transfer(opcode, role, qbits, count, address, bank, deps):
    return {
        "opcode": opcode,
        "deps_before": deps,
        "tensor_role": role,
        "qbits": qbits,
        "num_elements": count,
        "dram_addr": address,
        "spm_bank": bank,
        "spm_offset": 0,
    }


@pytest.fixture
def entries():
    """Plain CMDQ 1.0: a 32 x 64 input times a 64 x 48 weight, at W4A8."""
    product = {
        "opcode": "TE_GEMM_TILE",
        "deps_before": [0, 1],
        "te_id": 0,
        "m": 32,
        "n": 48,
        "k": 64,
    }
    product |= {"qbits_weight": 4, "qbits_activation": 8}
    for bank, operand in enumerate(["ifm", "wgt", "ofm"]):
        product |= {f"{operand}_bank": bank, f"{operand}_offset": 0}
    work = [
        transfer("DMA_LOAD_TILE", "activation", 8, 2048, 0, 0, []),
        transfer("DMA_LOAD_TILE", "weight", 4, 3072, 4096, 1, []),
        product,
        transfer("DMA_STORE_TILE", "activation", 8, 1536, 8192, 2, [2]),
    ]
    end = {"opcode": "END", "layer_id": None, "deps_before": [3]}
    return [{"id": i, "layer_id": "fc", **entry} for i, entry in enumerate([*work, end])]


@pytest.fixture
def write_queue(tmp_path):
    def write(entries, version="1.0"):
        path = tmp_path / "queue.json"
        path.write_text(
            json.dumps(
                {"cmdq": entries, "metadata": {"version": version, "graph_name": "one_tile"}}
            )
        )
        return path

    return write
