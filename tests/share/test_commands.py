"""`sluice run`, `doctor` and `top` as people type them."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import pytest

NO_GPU = {"FAKE_CUDA_FAIL": "cuInit=100"}


def test_run_keeps_arguments_streams_and_status(stage):
    script = 'cat; printf "<%s>" "$@"; echo oops >&2; exit 7'
    words = ["--mps", "--", "[a,b]", "", "two words", "top"]
    result = stage.run("run", "--priority", "3", "--", "sh", "-c", script, "sh", *words, input="in")
    assert result.stdout == "in" + "".join(f"<{word}>" for word in words)
    assert (result.stderr, result.returncode) == ("oops\n", 7)


def test_run_keeps_signals(stage, cli):
    killed = stage.run("run", "--", "sh", "-c", "kill -TERM $$")
    assert killed.returncode == -signal.SIGTERM
    probe = ["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"]
    through_python = cli("run", "--", *probe, env=stage.environment)
    assert through_python.stdout == subprocess.check_output(probe, text=True)


def test_other_preloaded_libraries_and_dlsym_work_as_before(stage):
    neighbour = stage.build / "fake" / "libneighbour.so"
    script = (
        "import ctypes, os; everything = ctypes.CDLL(None);"
        "print(os.getppid() < 0, everything.curl_easy_init(),"
        "hasattr(everything, 'cuLaunchKernel'), len(os.listdir('/proc/self/task')))"
    )
    environment = stage.environment | {"LD_PRELOAD": str(neighbour)}
    result = stage.run("run", "--", sys.executable, "-c", script, env=environment)
    assert result.stdout.split() == ["True", "42", "False", "1"]
    assert list(stage.state.iterdir()) == []


def test_the_library_needs_and_offers_only_what_it_should(preload_library):
    needed = subprocess.check_output(["objdump", "-p", preload_library], text=True)
    assert not [line for line in needed.splitlines() if "NEEDED" in line and "libcu" in line]
    exports = subprocess.check_output(["nm", "-Dj", "--defined-only", preload_library], text=True)
    others = {
        name
        for name in exports.split()
        if not name.startswith(("cu", "nccl", "nvml", "sluice_", "orion_"))
    }
    assert others == {"dlsym", "sigaction", "signal", "__sysv_signal", "_exit"}


def test_with_no_gpu_it_says_so_once_and_runs_the_command(stage):
    command = ["run", "--mps", "--", "sh", "-c", "sh -c 'echo ran'"]
    result = stage.run(*command, env=stage.environment | NO_GPU)
    assert (result.stdout, result.returncode) == ("ran\n", 0)
    assert result.stderr.count("\n") == result.stderr.count("no GPU") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--priority", "8"], "--priority: expected high, low or 0 to 7, not '8'"),
        (["--memory", "20"], "--memory: expected a size"),
        (["--memory", "-1G"], "--memory"),
        (["--slowdown", "0.05"], "--slowdown: expected a percentage"),
        (["--min-share", "101%"], "--min-share"),
        (["--slice", "maybe"], "--slice"),
        (["--code", "own"], "--code: expected shared or private"),
        (["--prioritty", "high"], "--prioritty"),
        (["--trace", "/no/such/folder/trace.json"], "/no/such/folder"),
        (["--profile", "/no/such/folder/profile.json"], "/no/such/folder"),
    ],
)
def test_a_bad_flag_stops_the_command_from_starting(stage, flags, cause):
    result = stage.run("run", *flags, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_an_unusable_state_folder_or_command(stage):
    assert stage.run("run").returncode == 2
    assert stage.run("run", "--", "no-such-program").returncode == 127
    stage.state.rmdir()
    stage.state.write_text("a file")
    result = stage.run("run", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"state folder {stage.state}" in result.stderr


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(None, 0o600), (0o770, 0o660)])
def test_state_is_private_unless_its_folder_is_shared(stage, folder_mode, file_mode):
    if folder_mode:
        stage.state.mkdir()
        stage.state.chmod(folder_mode)
    stage.client("low")
    assert stat.S_IMODE(stage.state.stat().st_mode) == (folder_mode or 0o700)
    assert {stat.S_IMODE(file.stat().st_mode) for file in stage.state.iterdir()} == {file_mode}


def environment_under(*command, **variables):
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    output = subprocess.check_output([*command, "env"], env={"PATH": path, **variables}, text=True)
    return dict(line.split("=", 1) for line in output.splitlines())


def test_run_changes_only_its_own_variables(stage):
    given = {"PYTHONHOME": "/the/programs/own", "SLUICE_STATE_DIR": str(stage.state), "a.b": "c"}
    plain = environment_under(**given)
    under_run = environment_under("sluice", "run", "--memory", "1G", "--", **given)
    added = {"LD_PRELOAD", "SLUICE_CLIENT", "SLUICE_NAME", "SLUICE_PRIORITY", "SLUICE_MEMORY"}
    assert under_run.items() > plain.items() and under_run.keys() - plain.keys() == added


def test_a_flag_wins_over_its_variable_and_that_over_the_default(stage):
    run, state = [stage.sluice, "run"], {"SLUICE_STATE_DIR": str(stage.state)}
    given = {
        "SLUICE_MEMORY": "1G",
        "SLUICE_PRIORITY": "2",
        "SLUICE_STRICT": "1",
        "SLUICE_CLIENT": "x",
    }
    found = environment_under(*run, "--priority", "3", "--strict=false", "--", **given, **state)
    assert [found[name] for name in given] == ["1G", "3", "false", "x"]

    nested = environment_under(*run, "--memory", "2G", "--", *run, "--", **state)
    assert (nested["SLUICE_MEMORY"], nested["SLUICE_NAME"]) == ("2G", "env")
    named = environment_under(*run, "--name", "outer", "--", *run, "--", **state)
    assert named["SLUICE_NAME"] == "outer"

    refused = stage.run("run", "--", "true", env=stage.environment | {"SLUICE_MEMORY": "lots"})
    assert refused.returncode == 2 and "SLUICE_MEMORY" in refused.stderr


def test_strict_refuses_to_run_with_no_gpu(stage):
    result = stage.run("run", "--strict", "--", "echo", "ran", env=stage.environment | NO_GPU)
    assert (result.returncode, result.stdout) == (2, "") and "no GPU" in result.stderr
    assert stage.run("run", "--strict", "--", "echo", "ran").stdout == "ran\n"


def test_a_mistyped_subcommand_is_named(stage):
    result = stage.run("doctro")
    assert result.returncode == 2 and "'doctro' (did you mean 'doctor'?)" in result.stderr


@pytest.mark.parametrize("arguments", [["top", "--json"], ["doctor"], ["--version"]])
def test_lost_output_is_a_failure(stage, arguments):
    with open("/dev/full", "w") as full:
        result = subprocess.run([stage.sluice, *arguments], stdout=full, env=stage.environment)
    assert result.returncode == 1


def test_no_file_of_sluices_becomes_a_programs_closed_output(stage, tmp_path):
    script = "os.close(1); step(); time.sleep(0.3); sys.exit(os.path.exists('/proc/self/fd/1'))"
    assert stage.python(script, "--trace", tmp_path / "trace.json").process.wait(30) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become other users")
def test_a_groups_folder_works_for_all_of_the_group(stage):
    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o777)
        state = Path(parent) / "state"
        state.mkdir()
        os.chown(state, 0, 61000)
        state.chmod(0o770)
        stage.environment["SLUICE_STATE_DIR"] = str(state)
        script = "os.setgroups([61000]); os.setgid({0}); os.setuid({0})\n"
        script += "step(); print(0, flush=True); input()"
        for user in (61001, 61002):
            stage.python(script.format(user), "--name", str(user)).answer()
        for _ in range(2):
            assert stage.eventually(
                lambda: [c["state"] for c in stage.top().values()] == ["idle"] * 2
            )
            shutil.rmtree(state)
            assert stage.eventually(lambda: state.exists() and any(state.iterdir()))


def test_the_doctor_names_processes_outside_and_in_other_folders(stage, tmp_path):
    inside, outside = stage.client("low"), stage.start()
    elsewhere = stage.client("low", state_dir=tmp_path / "other")
    outside.do("launch 1 1; sync")
    report = stage.run("doctor").stdout
    assert f"(pid {outside.process.pid}) is outside Sluice" in report
    assert f"(pid {elsewhere.process.pid}) is in the state folder {tmp_path / 'other'}" in report
    assert f"(pid {inside.process.pid})" not in report


def test_top_names_its_folder_and_tells_held_from_busy(stage):
    stage.held_pair()

    def rows():
        table = stage.run("top", "--once").stdout
        assert str(stage.state) in table
        return [line.split()[1:5] for line in table.splitlines() if line.startswith("  actor")]

    def percent(text):
        return int(text.removesuffix("%"))

    def is_told(server, job):
        return (server[1], job[1]) == ("busy", "held") and percent(job[2]) < 10 < percent(job[3])

    assert stage.eventually(lambda: is_told(*rows()))


def test_the_doctor(stage):
    report = stage.run("doctor").stdout
    assert "Simulated GPU" in report and "they take hold" in report
    assert "this driver lacks" in report

    newer = stage.run("doctor", env=stage.environment | {"FAKE_CUDA_NEWER": "cuGraphLaunch"})
    assert "newer version than the hooks: cuGraphLaunch" in newer.stdout
    absent = stage.run("doctor", env=stage.environment | NO_GPU)
    assert "no GPU" in absent.stdout
    assert newer.returncode == absent.returncode == 1


def test_top_keeps_names_as_text(stage):
    assert "No clients" in stage.run("top", "--once").stdout
    job = stage.client("low", name='a"b\\c\n\x1b[2J{x}')
    job.do("loop launch 500 1")
    assert job.goes_on()
    report = stage.top()['a"b\\c  [2J{x}']
    assert report["kernels_total"] > 100
    assert stage.eventually(lambda: stage.top()[report["name"]]["launches_per_second"] > 0)
    assert "\x1b" not in stage.run("top", "--once").stdout
    metrics = stage.run("top", "--prometheus").stdout.splitlines()
    assert all(line.startswith(("# ", "sluice_")) for line in metrics)
    assert any(line.startswith("sluice_priority{") and r'"a\"b\\c' in line for line in metrics)
    job.do("stop")
    assert stage.top().popitem()[1]["longest_kernels"][0]["name"].startswith("sleep_500")


def test_clients_share_a_trace(stage, tmp_path):
    trace = tmp_path / "trace.json"
    server, job = (stage.client(level, name=f'"{level}', trace=trace) for level in ("high", "low"))
    server.do("launch 5000 10")
    server.do("loop launch 2000 1")
    job.do("loop launch 300 1")
    assert job.comes_to_a_stop()
    server.do("stop")
    assert job.goes_on()
    server.finish()
    job.finish()

    events = json.loads(trace.read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["ph"] == "M"]
    assert {name.split()[0] for name in names} == {"sluice", '"high', '"low'}
    served = [event for event in events if event["name"].startswith("sleep_5000")]
    assert len(served) == 10 and all(event["dur"] >= 5000 for event in served)
    assert {event["args"]["classes admitted"] for event in events if event["ph"] == "C"} == {0, 5}


def test_a_trace_never_overwrites_another_file(stage, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("precious")
    assert stage.run("run", "--trace", script, "--", "true").returncode == 2
    assert script.read_text() == "precious"


def test_a_saved_profile_is_used_from_the_first_launch(stage, tmp_path):
    profile = tmp_path / "profile.json"
    first = stage.start("low", profile=profile)
    first.do("launch 200 10; sync")
    first.finish()
    [kernel] = json.loads(profile.read_text())["kernels"]
    assert kernel["kernel_id"].startswith("sleep_200") and kernel["duration_ms"] >= 0.2
    assert (kernel["sm_needed"], kernel["profile_type"]) == (16, "memory")

    # As another tool might write it: no version, a byte order mark, and CRLF.
    edited = {"kernels": [kernel | {"duration_ms": 20}]}
    profile.write_text(json.dumps(edited, indent=1), encoding="utf-8-sig", newline="\r\n")
    stage.client("high")
    second = stage.client("low", profile=profile, name="job", gate_interval="10ms")
    second.do("launch 50000 1; launch 200 3; sync")
    assert stage.top()["job"]["gates_total"] == 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "profile.json"),
        ('{"version": 2, "kernels": []}', "newer"),
        ('{"kernels": [{"kernel_id": "k", "duration_ms": -1}]}', "duration_ms"),
    ],
)
def test_a_bad_profile_is_refused_and_kept(stage, tmp_path, text, cause):
    profile = tmp_path / "profile.json"
    profile.write_text(text)
    result = stage.run("run", "--profile", profile, "--", "true")
    assert result.returncode == 2 and cause in result.stderr
    assert profile.read_text() == text


def test_help_shows_where_the_command_goes(stage):
    assert "sluice run [OPTIONS] -- COMMAND..." in stage.run("run", "--help").stdout


def test_q_quits_top_and_leaves_the_terminal_as_it_was(stage):
    keyboard, terminal = os.openpty()
    before = termios.tcgetattr(terminal)
    command = ["setsid", "--ctty", "--wait", stage.sluice, "top"]
    top = subprocess.Popen(command, stdin=terminal, stdout=terminal, env=stage.environment)
    while b"q quits" not in os.read(keyboard, 4096):
        pass
    os.write(keyboard, b"q")
    assert top.wait(10) == 0 and termios.tcgetattr(terminal) == before
