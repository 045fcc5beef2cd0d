#!/usr/bin/env bash
# scripts/test-archive.sh x86_64|aarch64 [PYTEST ARGUMENTS...]
# Builds the archive, and runs its tests on the fake driver under the loader of glibc 2.28.
# Another architecture's run under qemu. This machine's own also goes through the cluster tests.
set -euo pipefail
cd "$(dirname "$0")/.."

architecture=$1
shift
build=$PWD/build/portable-$architecture
root=$PWD/build/tools/$architecture/$architecture-conda-linux-gnu/sysroot
SLUICE_TESTS=ON scripts/archive.sh "$architecture"
cmake --build "$build" --target actor fake_nvml

# `sluice` finds its library by its own path, so the loader has to be its interpreter.
tree=$build/on-old-glibc
rm -rf "$tree"
cp -r "$build/sluice" "$tree"
patchelf --set-interpreter "$root/lib64/ld-2.28.so" "$tree/bin/sluice"
patchelf --force-rpath --set-rpath "$root/lib64" "$tree/bin/sluice"
loader="$root/lib64/ld-2.28.so --library-path $root/lib64:$build/fake"
selection=
if [ "$architecture" != "$(uname -m)" ]; then
  scripts/apt-install.sh qemu-user
  loader="qemu-$architecture $loader"
  mv "$tree/bin/sluice" "$tree/bin/emulated"
  printf '#!/bin/sh\nexec qemu-%s "%s" "$@"\n' "$architecture" "$tree/bin/emulated" >"$tree/bin/sluice"
  chmod +x "$tree/bin/sluice"
  # Three load the library into this machine's Python, and qemu renumbers real-time signals.
  selection="not reaches_a_handler and not sees_only_the_actions and not nvml and not SIGRTMIN"
fi

export SLUICE_TEST_BUILD=$build SLUICE_TEST_SYSROOT=$root
SLUICE_TEST_INSTALLATION=$tree SLUICE_TEST_LOADER=$loader \
  .venv/bin/python -m pytest --quiet -k "$selection" "$@" \
  tests/share/test_{scheduling,memory,signals,ranks}.py
if [ "$architecture" = "$(uname -m)" ]; then
  SLUICE_TEST_INSTALLATION=$build/sluice scripts/test-cluster.sh --quiet
fi
