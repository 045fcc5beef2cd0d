"""The SPANK plugin on a real Slurm node, with one simulated GPU."""

import os
import pwd
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.node import (
    BUILD,
    JOB,
    ROOT,
    SERVER,
    WORK,
    Progress,
    install,
    run,
    scrape,
    start,
    wait_for,
)

PREFIX = WORK / "sluice"
STATE = WORK / "state"
OUTPUT = WORK / "output"
CONFIGURATION = {
    "slurm.conf": f"""
        ClusterName=test
        SlurmctldHost=node1(127.0.0.1)
        SlurmUser=root
        StateSaveLocation={WORK}/slurmctld
        SlurmdSpoolDir={WORK}/slurmd
        PlugStackConfig={WORK}/plugstack.conf
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        MailProg=/bin/true
        SelectType=select/cons_tres
        SelectTypeParameters=CR_Core
        SchedulerParameters=batch_sched_delay=0
        SlurmdParameters=config_overrides
        GresTypes=gpu,shard
        NodeName=node1 NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:1,shard:4
        PartitionName=all Nodes=node1 Default=YES
    """,
    "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # Which, unlike v2, makes none unless it is asked.
    "gres.conf": f"Name=gpu File={WORK}/nvidia0\nName=shard Count=4\n",
    "plugstack.conf": f"required {PREFIX}/lib/spank_sluice.so prefix={PREFIX} state={STATE}\n",
}
ENVIRONMENT = {
    "PATH": f"{WORK}/fake:{os.environ['PATH']}",
    "LD_LIBRARY_PATH": f"{WORK}/fake",
    "SLURM_CONF": f"{WORK}/slurm.conf",
}


def as_user(name):
    user = pwd.getpwnam(name)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "env": ENVIRONMENT}


def srun(*arguments, **variables):
    options = as_user("nobody") | {"env": ENVIRONMENT | variables, "cwd": WORK, "timeout": 60}
    return subprocess.run(["srun", *arguments], capture_output=True, text=True, **options)


def start_agent():
    environment = ENVIRONMENT | {"SLUICE_STATE_DIR": str(STATE)}
    agent = start(PREFIX / "bin/sluice", "agent", env=environment)
    wait_for(lambda: scrape("127.0.0.1", "sluice_gpu_healthy"))
    return agent


@pytest.fixture(scope="module", autouse=True)
def servers():
    for folder in (OUTPUT, WORK / "slurmctld", WORK / "slurmd", Path("/run/munge")):
        folder.mkdir(parents=True)
    OUTPUT.chmod(0o1777)
    shutil.copytree(BUILD / "fake", WORK / "fake")
    os.mkfifo(WORK / "nvidia0")
    for name, text in CONFIGURATION.items():
        (WORK / name).write_text(text)
    install(PREFIX)
    source, plugin = ROOT / "src/slurm/spank_sluice.c", PREFIX / "lib/spank_sluice.so"
    run("cc", "-shared", "-fPIC", source, "-o", plugin)

    run("mungekey", "-c", "-k", WORK / "munge.key")
    servers = [start("munged", "-F", "-f", "--key-file", "munge.key", "--seed-file", "munge.seed")]
    wait_for(lambda: run("munge", "-n"))
    servers += [start(name, "-D", env=ENVIRONMENT) for name in ("slurmctld", "slurmd")]
    servers.append(start_agent())
    wait_for(lambda: "idle" in run("sinfo", "-h", env=ENVIRONMENT))
    yield servers
    for server in servers:
        server.kill()


def test_one_users_job_yields_to_anothers_server(servers):
    job, server = Progress(OUTPUT / "job"), Progress(OUTPUT / "server")
    batch = ["sbatch", "--parsable", "--gres=shard:1", "--sluice=low", "-J", "train"]
    script = f'#!/bin/sh\nsrun sh -c "{JOB}"\n'
    number = run(*batch, "-o", job.output, input=script, cwd=WORK, **as_user("nobody")).strip()
    assert job.goes_on()
    flags = ["--gres=shard:1", "--sluice=high", "-J", "serve", "-o", server.output]
    serving = start("srun", *flags, "sh", "-c", SERVER, **as_user("daemon"))
    assert server.goes_on() and job.stops()

    servers[-1].kill()
    servers[-1].wait()
    assert job.stops()
    servers[-1] = start_agent()
    clients = {each["user"]: each for each in scrape("127.0.0.1", "sluice_priority")}
    assert {user: each["value"] for user, each in clients.items()} == {"nobody": 7, "daemon": 0}
    assert clients["nobody"]["slurm_job"] == number
    assert clients["nobody"]["client"] == f"{number}/train"

    run("scancel", "--name", "serve", env=ENVIRONMENT)
    serving.wait(60)
    assert job.goes_on()
    run("scancel", number, env=ENVIRONMENT)


def test_the_ranks_of_a_step_are_one_client_and_keep_their_own_libraries():
    own = f"{WORK}/fake/libneighbour.so"
    result = srun(
        "--sluice=low", "-n2", "sh", "-c", "echo $SLUICE_CLIENT $LD_PRELOAD", LD_PRELOAD=own
    )
    first, second = result.stdout.splitlines()
    assert first == second and first.endswith(f" {own}:{PREFIX}/lib/libsluice.so")


def test_other_jobs_are_left_alone():
    result = srun("env")
    assert "SLURM_JOB_ID" in result.stdout
    assert "SLUICE_" not in result.stdout and "LD_PRELOAD" not in result.stdout


def test_a_bad_priority_is_refused():
    result = srun("--sluice=urgent", "echo", "ran")
    assert result.returncode and not result.stdout and "expected high or low" in result.stderr


def test_with_no_state_folder_a_job_is_refused_and_the_node_stays_up():
    STATE.chmod(0o700)
    result = srun("--sluice=low", "echo", "ran")
    STATE.chmod(0o1777)
    assert result.returncode and not result.stdout and "sluice agent" in result.stderr
    assert srun("--sluice=low", "echo", "ran").stdout == "ran\n"
