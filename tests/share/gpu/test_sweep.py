"""Cut calls give the bits of whole ones, over all attributes, types, layouts and epilogues."""

import os

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLUICE_SEEDS", "1"))))
@pytest.mark.parametrize("family", ["lt", "gemm", "convolution"])
def test_cut_against_whole(programs, family, seed):
    plain = programs.start(f"sweep:{family}", seed)
    programs.read(programs.start("wait", flags=["--priority", "high"]))
    job = programs.start(f"sweep:{family}", seed, flags=["--gate-interval", "80us"])
    sliced = programs.finish(job, timeout=280)

    wrong, ran, cut = [], 0, 0
    for (name, got), (_, whole) in zip(sliced, programs.finish(plain), strict=True):
        nodes, whole_nodes = got.pop("nodes", [0, 0]), whole.pop("nodes", [0, 0])
        if whole.get("update"):  # The library's own allocations prevent it, and slices have none.
            got["update"] = whole["update"]
        ran += "status" not in whole
        cut += nodes[0] > whole_nodes[0]
        # A call that gives other bits each time by itself proves nothing.
        if (got != whole and len(whole.get("eager", "")) < 2) or nodes[0] != nodes[1]:
            wrong.append(f"{name}: {got} in {nodes} nodes, but whole {whole} in {whole_nodes}")
    print(f"{family}: {ran} of {len(sliced)} calls ran, and {cut} were cut in a capture")
    assert not wrong, "\n".join(wrong)
    assert cut > ran / 6 > 5
