"""Kernels are rewritten to run as ranges of blocks. NVIDIA's disassembler says what was done."""

import os
import random
import re
import subprocess

import pytest

from tests.share import cubins

KERNEL = 'extern "C" __global__ void {}k(int* out) {{ {}; }}'
INDEX = "out[blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)] = blockDim.z"


@pytest.fixture
def rewrite(stage, tmp_path):
    def run(image, architecture=90, kernel="k", *rounds):
        (tmp_path / "image").write_bytes(image)
        command = [
            stage.build / "fake" / "rewrite",
            tmp_path / "image",
            architecture,
            kernel,
            *rounds,
        ]
        return subprocess.run(list(map(str, command)), capture_output=True)

    return run


def uniform_registers(lines):
    """Descriptors and wide operands take the registers after the one that they name."""
    named = set()
    for line in lines:
        width = (
            4 if re.search("GMMA|UTMA", line) else 2 if re.search(r"\.64|WIDE|desc", line) else 1
        )
        named |= {
            int(first) + more for first in re.findall(r"\bUR(\d+)", line) for more in range(width)
        }
    return named


def check_only_the_grid_has_moved(before, after):
    prologue = after[len(before) :]
    ends = prologue.index("BRA 0x10")
    assert after[0] == f"BRA {16 * len(before):#x}" and prologue[ends - 1] == before[0]

    homes, firsts = {}, set()
    for start in range(0, ends - 1, 3):
        home, axis = re.fullmatch(r"S2UR UR(\d+), SR_CTAID\.(.)", prologue[start]).groups()
        [offset] = re.fullmatch(r"ULDC UR4, c\[0x0\]\[(\w+)\]", prologue[start + 1]).groups()
        assert prologue[start + 2] == f"UIADD3 UR{home}, UR{home}, UR4, URZ"
        homes[axis] = int(home)
        firsts.add(int(offset, 16) - 4 * "XYZ".index(axis))
    assert len(firsts) <= 1 and len({4, *homes.values()}) == len(homes) + 1
    assert not uniform_registers(before) & set(homes.values())

    shifts = {first - 24 for first in firsts}
    sizes = re.compile(r"c\[0x0\]\[(U?RZ|0x0|0x4|0x8|0xc|0x10|0x14)\]")
    for old, new in zip(before[1:], after[1:], strict=False):
        if read := re.fullmatch(r"(.*)S2(U?)R (\w+), SR_CTAID\.(.)", old):
            assert new == f"{read[1]}{read[2]}MOV {read[3]}, UR{homes[read[4]]}"
        elif size := sizes.search(old):
            moved = re.search(r"c\[0x0\]\[(\w+)\]", new)
            assert new.replace(moved[0], size[0]) == old
            shifts.add(int(moved[1], 16) - (0 if "RZ" in size[1] else int(size[1], 16)))
        else:
            assert new == old and "CTAID" not in old
    assert len(shifts) <= 1


@pytest.mark.parametrize("architecture", [80, 86, 90])
def test_a_sample_of_pytorchs_kernels(rewrite, tmp_path, architecture):
    """SLUICE_KERNELS sets how many."""
    draw, wanted = random.Random(architecture), int(os.environ.get("SLUICE_KERNELS", "12"))
    refusals, tried = [], 0
    while tried < wanted:
        fat_binary = draw.choice(cubins.pytorchs_fat_binaries())
        cubin = cubins.cubin_in(fat_binary, architecture)
        kernels = (
            [name[6:] for name in cubins.sections(cubin) if name.startswith(".text.")]
            if cubin
            else []
        )
        if not kernels:
            continue
        tried, kernel = tried + 1, draw.choice(kernels)
        result = rewrite(fat_binary, architecture, kernel)
        if result.returncode == 2:
            refusals.append(result.stderr.decode())
            continue
        assert result.returncode == 0
        listings = (
            cubins.disassemble(one, kernel, architecture, tmp_path / "code")
            for one in (cubin, result.stdout)
        )
        check_only_the_grid_has_moved(*listings)
        old, new = cubins.sections(cubin), cubins.sections(result.stdout)
        changed = {
            name
            for name in old
            if ".shared" not in name
            and name != ".nv.global"
            and cubin[old[name]] != result.stdout[new[name]]
        }
        assert changed == {
            ".symtab",
            *(f"{part}.{kernel}" for part in (".text", ".nv.info", ".nv.constant0")),
        }
    print(refusals)
    assert len(refusals) <= wanted / 4


@pytest.mark.parametrize("lz4", [False, True])
def test_a_fat_binary_gives_what_its_cubin_does(rewrite, lz4):
    cubin = cubins.compile_cubin(KERNEL.format("", INDEX))
    assert rewrite(cubins.fat_binary_of(cubin, lz4=lz4)).stdout == rewrite(cubin).stdout != b""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("__device__ int count;" + KERNEL.format("", "*out = atomicAdd(&count, 1)"), "variables"),
        ("__constant__ int table[8];" + KERNEL.format("", "*out = table[*out]"), "variables"),
        (KERNEL.format("", 'printf("%d", blockIdx.x)'), "calls a function"),
        (KERNEL.format("", "(*(void (**)())out)()"), "calls a function"),
        (KERNEL.format("__cluster_dims__(2) ", INDEX), "attribute"),
        (KERNEL.format("", 'asm("mov.u32 %0, %%nclusterid.x;" : "=r"(*out))'), "its launch"),
        (KERNEL.format("", 'asm("mov.u32 %0, %%smid;" : "=r"(*out))'), "special register"),
        ('extern "C" __global__ void k() {}', "no parameters"),
    ],
)
def test_what_could_go_wrong_is_refused(rewrite, source, reason):
    result = rewrite(cubins.compile_cubin(source))
    assert result.returncode == 2 and reason in result.stderr.decode()


def test_images_with_no_known_code_for_the_gpu_are_refused(rewrite):
    source = KERNEL.format("", INDEX)
    assert b"architecture" in rewrite(cubins.compile_cubin(source, 100), 100).stderr
    assert b"PTX" in rewrite(cubins.fat_binary_of(b".version 8.0\n" * 9, kind=1)).stderr
    assert b"PTX" in rewrite(cubins.fat_binary_of(cubins.compile_cubin(source, 80), 80)).stderr


@pytest.mark.parametrize("form", ["cubin", "fat", "lz4"])
def test_a_damaged_image_is_rewritten_or_refused_and_nothing_else(rewrite, form):
    image = cubins.compile_cubin(KERNEL.format("", f"assert(out); {INDEX}"))
    image = image if form == "cubin" else cubins.fat_binary_of(image, lz4=form == "lz4")
    rounds = int(os.environ.get("SLUICE_FUZZ_ROUNDS", "5000"))
    result = rewrite(image, 90, "k", rounds)
    assert result.returncode == 0, result.stderr
    assert 0 < int(result.stdout) < rounds


# Its parameter is the fake driver's.
FAKE_KERNEL = """
struct Arguments {{ long words[18]; }};
{}
extern "C" __global__ void k(Arguments a) {{ *(int*)a.words[0] = blockIdx.x + gridDim.y {}; }}
"""


def job_with(stage, tmp_path, source, **settings):
    (tmp_path / "k.cubin").write_bytes(cubins.compile_cubin(source))
    stage.client("high")
    job = stage.client("low", name="job", **settings)
    assert job.do(f"load {tmp_path / 'k.cubin'}") == 0
    return job


@pytest.mark.parametrize("grid", ["4000 1 1", "50 70 1", "600 3 2", "7 9 40", "1 1 3000"])
def test_slices_cover_the_grid_once_and_in_order(stage, tmp_path, grid):
    job = job_with(stage, tmp_path, FAKE_KERNEL.format("", ""))
    assert stage.eventually(lambda: job.do(f"grid 3000 {grid}") > 5)
    assert job.do(f"grid-graph 3000 {grid}") > 5
    assert job.do("disorders") == 0
    assert stage.eventually(lambda: stage.top()["job"]["longest_kernels"][0]["why_whole"] is None)


@pytest.mark.parametrize(
    ("source", "grid", "settings", "reason"),
    [
        (("__device__ int g;", "+ g"), "4000 1 1", {}, "it uses its module's variables"),
        (("", ""), "16 1 1", {}, "the GPU holds all its blocks at once"),
        (("", ""), "4000 1 1", {"rewrite": "off"}, "--rewrite is off"),
    ],
)
def test_top_says_why_a_long_kernel_stays_whole(stage, tmp_path, source, grid, settings, reason):
    job = job_with(stage, tmp_path, FAKE_KERNEL.format(*source), **settings)
    assert [job.do(f"sleep 20000; grid 3000 {grid}") for _ in range(6)] == [1] * 6
    assert stage.eventually(lambda: f"not cut: {reason}" in stage.run("top", "--once").stdout)


def test_a_graph_whose_cut_kernel_is_changed_runs_the_change(stage, tmp_path):
    job = job_with(stage, tmp_path, FAKE_KERNEL.format("", ""))
    assert stage.eventually(lambda: job.do("grid 3000 4000 1 1") > 5)
    assert job.do("grid-graph 3000 4000 1 1") > 5
    assert job.do("tally; update-node 100; replay; sync; tally") == 100


@pytest.mark.parametrize(("made", "changed"), [("graph", "new-kernel"), ("child", "new-child")])
def test_a_graph_that_follows_one_launch_stays_cut_through_updates(stage, tmp_path, made, changed):
    job = job_with(stage, tmp_path, FAKE_KERNEL.format("", ""))
    assert job.do("grid 3000 4000 1 1") == 1
    slices = job.do(f"grid-{made} 3000 4000 1 1")
    assert slices > 5 and job.do(f"grid-{changed} 3000 4000 1 1") == slices
    assert job.do(f"grid-{changed} 3000 900 1 1") == 1
    assert job.do("disorders") == 0


def test_an_untimed_kernel_in_a_graph_is_cut_if_its_grid_alone_makes_it_long(stage, tmp_path):
    job = job_with(stage, tmp_path, FAKE_KERNEL.format("", ""))
    assert job.do("grid-graph 3000 1000 1 1") == 1
    assert job.do("grid-graph 3000 4000 4 1") > 2
    assert job.do("disorders") == 0


def test_a_long_fill_comes_in_slices_that_cover_it(stage):
    stage.client("high")
    job = stage.client("low")
    assert stage.eventually(lambda: job.do("fill 3000001") > 5)
    assert job.do("disorders") == 0
