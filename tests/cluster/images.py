"""Container images made with no registry. The fake driver is in them, where NVIDIA's runtime would
mount the real one."""

import hashlib
import json
import platform
import re
import shutil
import tarfile

from tests.cluster.node import ARCHIVE, BUILD, PORTABLE, ROOT, WORK, run

OLD_SYSTEM = ROOT / "build/tools/{0}/{0}-conda-linux-gnu/sysroot".format(platform.machine())
MPS_CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY"
if [ "$1" = -d ]; then echo "$@" > started; else [ -e started ]; fi
"""


def copy(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)


def with_shell(name):
    root = WORK / name / "root"
    copy(["/bin/busybox"], root / "bin")
    for tool in ("sh", "sleep", "env", "echo", "cat"):
        (root / "bin" / tool).symlink_to("busybox")
    return root


def load(root, **config):
    folder, name = root.parent, root.parent.name
    run("tar", "-C", root, "-cf", folder / "layer.tar", ".")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    files = {
        "config.json": {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/opt/sluice/bin:/bin", "LD_LIBRARY_PATH=/driver"], **config},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        },
        "manifest.json": [
            {"Config": "config.json", "RepoTags": [f"localhost/{name}:1"], "Layers": ["layer.tar"]}
        ],
    }
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    run("tar", "-cf", "image.tar", "layer.tar", *files, cwd=folder)
    run("ctr", "-n", "k8s.io", "images", "import", "--snapshotter", "native", folder / "image.tar")


def load_all():
    load(with_shell("pause"), Cmd=["sleep", "9999"])

    # Somebody else's image: glibc 2.28, and nothing of Sluice's.
    root = with_shell("old")
    patterns = ["ld-linux*", "lib[cm].so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]
    copy([file for each in patterns for file in OLD_SYSTEM.glob(f"lib64/{each}")], root / "lib64")
    (root / "lib").symlink_to("lib64")
    copy(PORTABLE.glob("fake/lib*.so*"), root / "driver")
    copy([PORTABLE / "fake/actor"], root / "bin")
    load(root)

    # As deploy/Dockerfile lays it out.
    root = with_shell("agent")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root / "opt", filter="data")
    plugin = BUILD / "libexec/sluice-kubernetes"
    copy([plugin], root / "opt/sluice/libexec")
    for library in set(re.findall(r"(/\S+) \(", run("ldd", plugin, PORTABLE / "bin/sluice"))):
        copy([library], (root / library[1:]).parent)
    copy([PORTABLE / "fake/libnvidia-ml.so.1"], root / "driver")
    (root / "bin/nvidia-cuda-mps-control").write_text(MPS_CONTROL)
    (root / "bin/nvidia-cuda-mps-control").chmod(0o755)
    load(root, Entrypoint=["sluice"])
