"""Long calls are cut, on the fake libraries. Their values come from the same calls uncut."""

import json

import pytest

PRODUCTS = ["NN 1000 2100 1", "TN 2100 1000 1", "NT 1100 1000 1", "TT 1000 1100 1", "TN 130 250 40"]
# A convolution has a number of images, and the floats from one to the next.
CASES = [
    *(f"multiply {sizes}" for sizes in PRODUCTS),
    "convolve 24 8",
    "convolve 37 20",
    "convolve 43 5",
]


def operations_for(stage, job, case):
    before = stage.top()["job"]["operations_total"]
    checksum = job.do(case)
    return checksum, stage.top()["job"]["operations_total"] - before


@pytest.mark.parametrize("case", CASES)
def test_slices_give_the_values_of_the_whole(stage, case):
    expected = stage.start().do(case)
    stage.client("high")
    checksum, operations = operations_for(stage, stage.client("low", name="job"), case)
    assert checksum == expected
    assert operations >= 4


@pytest.mark.parametrize(("company", "slicing"), [("low", "exact"), ("high", "off")])
def test_a_product_runs_whole_with_no_higher_client_or_when_told(stage, company, slicing):
    stage.client(company)
    job = stage.client("low", name="job", slice=slicing)
    assert operations_for(stage, job, CASES[0])[1] == 1


def test_top_says_that_a_product_which_ran_whole_is_cut_once_a_server_has_come(stage):
    def longest():
        job.do(CASES[0])
        return stage.top()["job"]["longest_kernels"][:1]

    job = stage.client("low", name="job")
    assert stage.eventually(lambda: any("cublas" in one["name"] for one in longest()))
    assert not longest()[0]["is_cut"]
    stage.client("high")
    assert stage.eventually(lambda: longest()[0]["is_cut"])
    assert longest()[0]["why_whole"] is None


@pytest.mark.parametrize(("slicing", "is_cut"), [("exact", False), ("always", True)])
def test_exact_refuses_slices_that_would_split_k(stage, slicing, is_cut):
    stage.client("high")
    job = stage.client("low", name="job", slice=slicing, FAKE_CUBLAS_SPLIT_K=1000 * 2100)
    assert (operations_for(stage, job, CASES[0])[1] > 1) == is_cut


@pytest.mark.parametrize(
    ("library", "slicing", "is_cut"),
    [
        ({"FAKE_CUDNN_SMALL": "kernel"}, "exact", False),
        ({"FAKE_CUDNN_SMALL": "kernel"}, "always", True),
        ({"FAKE_CUDNN_SMALL": "workspace"}, "always", False),
        ({"FAKE_CUDNN_SMALL": "refusal"}, "always", False),
        ({"FAKE_CUDNN_JIT": 1}, "always", False),
    ],
)
def test_a_convolution_is_cut_only_if_its_engine_suits_the_slices(stage, library, slicing, is_cut):
    expected = stage.start().do("convolve 24 8")
    stage.client("high")
    job = stage.client("low", name="job", slice=slicing, **library)
    checksum, operations = operations_for(stage, job, "convolve 24 8")
    assert (checksum, operations > 1) == (expected, is_cut)


def test_a_convolution_that_overrides_its_plans_shapes_runs_whole(stage):
    stage.client("high")
    assert operations_for(stage, stage.client("low", name="job"), "convolve-overridden")[1] == 1


BIAS_BATCH_STRIDE, SM_COUNT_TARGET, FILL_MODE, PLANE_OFFSET, OF_A_LATER_RELEASE = 10, 15, 6, 7, 60


@pytest.mark.parametrize(
    ("setting", "is_cut"),
    [
        (f"operation {SM_COUNT_TARGET} 8", True),
        (f"operation {BIAS_BATCH_STRIDE} 130", False),  # The plain one is cut by batch.
        (f"operation {FILL_MODE} 0", False),
        (f"operation {OF_A_LATER_RELEASE} 1", False),
        (f"layout {PLANE_OFFSET} 64", False),
    ],
)
def test_a_plan_serves_only_calls_with_the_same_safe_attributes(stage, setting, is_cut):
    expected = stage.start().do(f"multiply-lt {setting}")
    stage.client("high")
    job = stage.client("low", name="job")
    assert operations_for(stage, job, f"multiply-lt operation {SM_COUNT_TARGET} 0")[1] > 1
    checksum, operations = operations_for(stage, job, f"multiply-lt {setting}")
    assert (checksum, operations > 1) == (expected, is_cut)


@pytest.mark.parametrize("attribute", [904, 907, 999], ids=["vectorized", "virtual", "later"])
def test_a_convolution_with_an_attribute_that_is_not_known_to_be_safe_runs_whole(stage, attribute):
    stage.client("high")
    job = stage.client("low", name="job")
    assert operations_for(stage, job, f"convolve-with {attribute}")[1] == 1


@pytest.mark.parametrize("slicing", ["exact", "always"])
def test_planning_leaves_no_nodes_in_a_graph(stage, slicing):
    job = stage.client("low", slice=slicing, FAKE_CUBLAS_SPLIT_K=1000 * 2100)
    assert job.do("capture-multiply") == job.do("capture-multiply") == 1


def test_two_captures_update_each_other_whatever_is_learned_between_them(stage):
    job = stage.client("low")
    nodes = job.do("capture-multiply")
    stage.client("high")
    job.do("multiply NN 1000 2100 1; sleep 10000;" * 6 + "sync")
    assert job.do("capture-multiply") == nodes > 1


def test_slices_of_a_convolution_keep_the_alignment_that_it_declared(stage):
    stage.client("high")
    # Only every eighth image starts at a multiple of 32 bytes.
    assert operations_for(stage, stage.client("low", name="job"), "convolve 24 5")[1] == 3


def test_slices_of_a_convolution_add_up_to_its_cost(stage, tmp_path):
    stage.client("high")
    job = stage.start("low", trace=tmp_path / "trace.json")
    job.do("launch 1 1; sync; convolve 24 8")
    job.finish()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    costs = [event["args"] for event in events if event.get("cat") == "library"]
    x, w, y = 24 * 256 * 130**2, 512 * 256 * 9, 24 * 512 * 128**2
    assert len(costs) > 1
    assert sum(cost["flops"] for cost in costs) == pytest.approx(2 * y * w / 512)
    assert sum(cost["bytes"] for cost in costs) == pytest.approx(4 * (x + w + y))


def test_being_alone_on_one_gpu_does_not_stop_slicing_on_another(stage):
    stage.start("high").do("device 1; launch 1 1; sync")
    job = stage.client("low", name="job")
    job.do("device 1; launch 1 1; sync; device 0; launch 0 10; sync; launch 0 5000")
    for _ in range(3):
        before = stage.top()["job"]["operations_total"]  # On the last GPU.
        job.do("device 0; launch 0 20; device 1; multiply NN 200 2100 1")
        assert stage.top()["job"]["operations_total"] - before > 1


def test_a_call_and_its_kernels_count_once(stage, tmp_path):
    trace = tmp_path / "trace.json"
    job = stage.start("low", name="job", trace=trace, FAKE_CUBLAS_SPLIT_K=10**9)
    job.do("multiply NN 100 200 1; all-reduce; declare 5e6; launch 10 1; sync")
    report = stage.top()["job"]
    assert (report["operations_total"], report["kernels_total"]) == (3, 4)
    job.finish()

    events = [event for event in json.loads(trace.read_text())["traceEvents"] if "cat" in event]
    assert [(event["cat"], event["args"]["flops"]) for event in events] == [
        ("library", 2 * 100 * 200 * 2**18),
        ("collective", 0),
        ("kernel", 5e6),
    ]
    assert events[0]["name"].startswith("cublasSgemm_v2")
    assert events[1]["args"]["bytes"] == 1024


def test_the_librarys_own_status_comes_back(stage):
    stage.client("high")
    assert stage.client("low").do("multiply-wrongly") == stage.start().do("multiply-wrongly") == 7
