#!/usr/bin/env bash
# scripts/test-archive.sh x86_64|aarch64 [PYTEST ARGUMENTS...]
# Builds the archive, and runs its library's tests on the fake driver under the loader of glibc 2.28.
# Another architecture's run under qemu. This machine's own also goes through the cluster tests.
set -euo pipefail
cd "$(dirname "$0")/.."

architecture=$1
shift
build=$PWD/build/portable-$architecture
root=$PWD/build/tools/$architecture/$architecture-conda-linux-gnu/sysroot
SLUICE_TESTS=ON scripts/archive.sh "$architecture"
cmake --build "$build" --target actor fake_nvml

loader="$(echo "$root"/lib64/ld-2.28.so) --library-path $root/lib64:$build/fake"
if [ "$architecture" != "$(uname -m)" ]; then
  scripts/apt-install.sh qemu-user
  loader="qemu-$architecture $loader"
fi
export SLUICE_TEST_BUILD=$build SLUICE_TEST_INSTALLATION=$build/sluice SLUICE_TEST_SYSROOT=$root
SLUICE_TEST_LOADER=$loader .venv/bin/python -m pytest --quiet "$@" \
  tests/share/test_{scheduling,memory,signals,ranks}.py
[ "$architecture" != "$(uname -m)" ] || scripts/test-cluster.sh --quiet
