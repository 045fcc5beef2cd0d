"""The pages on the NPU's formats leave nothing out."""

import json
import re

import yaml

from sluice.npu import OfflineCompiler
from tests.docs import samples
from tests.docs.manual import ROOT, blocks


def test_the_hardware_page_lists_the_reference_preset(tmp_path):
    files = {block.file: block.code for block in blocks(ROOT / "docs" / "cmdq-hardware.md")}
    shown = yaml.safe_load(files["reference.yaml"] + files["45nm.yaml"])
    OfflineCompiler.compile(samples.FILES["model.onnx"](), "reference").save(tmp_path)
    preset = json.loads((tmp_path / "hardware.json").read_text())
    sections = {name: keys for name, keys in preset.items() if isinstance(keys, dict)}
    assert json.loads(json.dumps(shown)) == sections


def test_the_queue_page_names_every_opcode_and_field():
    folder = ROOT / "src" / "cmdq" / "format"
    opcodes = re.findall(r'X\(k\w+, "(\w+)"', (folder / "opcode.h").read_text())
    fields = re.findall(r'io\.\w+\("(\w+)"', (folder / "entry_json.cpp").read_text())
    assert opcodes and fields
    names = {re.sub(r"^VE_(\w+)_TILE$", r"\1", opcode) for opcode in opcodes} | set(fields)
    assert not names - set(re.findall(r"\w+", (ROOT / "docs" / "cmdq.md").read_text()))
