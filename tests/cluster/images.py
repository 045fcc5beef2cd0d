"""Container images made with no registry. The fake driver is in them, where NVIDIA's runtime would
mount the real one."""

import hashlib
import json
import platform
import re
from pathlib import Path

from tests.cluster.node import BUILD, INSTALLATION, ROOT, SYSROOT, WORK, copy, install, run

MPS_CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY"
if [ "$1" = -d ]; then echo "$@" > started; else [ -e started ]; fi
"""


def copy_libraries(programs, root):
    for library in set(re.findall(r"(/\S+) \(", run("ldd", *programs))):
        if not library.startswith(str(BUILD)):
            copy([library], (root / library[1:]).parent)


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

    # Somebody else's image, with nothing of Sluice's.
    root, actor = with_shell("program"), BUILD / "fake/actor"
    if SYSROOT:
        for pattern in ["ld-linux*", "lib[cm].so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]:
            copy(Path(SYSROOT).glob(f"lib64/{pattern}"), root / "lib64")
        (root / "lib").symlink_to("lib64")
    else:
        copy_libraries([actor, INSTALLATION / "lib/libsluice.so"], root)
    copy(BUILD.glob("fake/libcu*.so.*"), root / "driver")
    copy([actor], root / "bin")
    load(root)

    # As deploy/Dockerfile lays it out.
    root, plugin = with_shell("agent"), ROOT / "build/libexec/sluice-kubernetes"
    install(root / "opt/sluice")
    copy([plugin], root / "opt/sluice/libexec")
    copy_libraries([plugin, INSTALLATION / "bin/sluice"], root)
    copy([BUILD / "fake/libnvidia-ml.so.1"], root / "driver")
    (root / "bin/nvidia-cuda-mps-control").write_text(MPS_CONTROL)
    (root / "bin/nvidia-cuda-mps-control").chmod(0o755)
    load(root, Entrypoint=["sluice"])
