"""Prints the manual's table of ops: python -m bench.onnx.op_table > docs/onnx-ops.md"""

import itertools

from sluice import _native


def markdown() -> str:
    table = _native.onnx.op_table()
    lines = [
        "# ONNX ops",
        "",
        f"Sluice imports these {len(table)} ops, in opsets 7 to {_native.onnx.NEWEST_OPSET}.",
        "`python -m bench.onnx.op_table` writes this page from the tables in `src/onnx/ops/`.",
        "",
        "| Family | Ops |",
        "|---|---|",
    ]
    for family, rows in itertools.groupby(table, lambda row: row[0]):
        lines.append(f"| {family} | {', '.join(op for _, op, _ in rows)} |")
    lines += ["", "## Limits", "", "| Op | Limit |", "|---|---|"]
    lines += sorted(f"| {op} | {note} |" for _, op, note in table if note)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(markdown(), end="")
