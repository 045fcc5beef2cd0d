#!/usr/bin/env bash
# scripts/archive.sh [x86_64|aarch64]
# Packs the scheduler alone into dist/, for glibc 2.28 and later. It needs micromamba, since the
# compiler and that glibc come from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."

architecture=${1:-x86_64}
platform=linux-${architecture/x86_64/64}
tools=$PWD/build/tools/$architecture
build=build/portable-$architecture
scripts/apt-install.sh patchelf
scripts/conda-install.sh "$tools" "gxx_impl_$platform=14" "sysroot_$platform=2.28"

# The libraries that it uses are all headers, and the system's copies serve. They come last in the
# search, so that the older glibc's headers win.
compiler=$tools/bin/$architecture-conda-linux-gnu
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSLUICE_COMPILER=OFF -DSLUICE_CLUSTERS=OFF \
  -DSLUICE_TESTS="${SLUICE_TESTS:-OFF}" -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$architecture" \
  -DCMAKE_C_COMPILER="$compiler-gcc" -DCMAKE_CXX_COMPILER="$compiler-g++" \
  -DCMAKE_PREFIX_PATH="/usr/lib/$(c++ -dumpmachine)/cmake" \
  -DCMAKE_CXX_FLAGS="-idirafter /usr/include" \
  -DCMAKE_{EXE,SHARED}_LINKER_FLAGS="-static-libstdc++ -static-libgcc" >/dev/null
cmake --build "$build" --target sluice sluice_preload

tree=$build/sluice
rm -rf "$tree"
install -D -s --strip-program "$compiler-strip" -t "$tree/bin" "$build/bin/sluice"
install -D -s --strip-program "$compiler-strip" -t "$tree/lib" "$build/lib/libsluice.so"
# That compiler has the loader search its own folder.
patchelf --remove-rpath "$tree/bin/sluice" "$tree/lib/libsluice.so"
install -D -m 644 -t "$tree/include/sluice" include/sluice/share.h
install -D -m 644 -t "$tree/share/sluice" LICENSE src/slurm/spank_sluice.c deploy/systemd/*
for package in libcli11-dev libfmt-dev libspdlog-dev nlohmann-json3-dev; do
  install -D -m 644 "/usr/share/doc/$package/copyright" "$tree/share/sluice/licenses/$package"
done
mkdir -p dist
tar -C "$build" --owner 0 --group 0 -czf "dist/sluice-linux-$architecture.tar.gz" sluice
