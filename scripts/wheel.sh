#!/usr/bin/env bash
# Packs build/ as a wheel in dist/ that needs only the C and C++ runtimes of the system.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Without the plugins for clusters, which would bring gRPC and OpenSSL with them.
python -m pip wheel --quiet --no-build-isolation --no-deps . -Cbuild-dir=build \
  -Cinstall.components="Unspecified;python" -w "$work/plain"

# auditwheel renames what it bundles, and a renamed libgomp would start a second pool of threads
# beside PyTorch's. Under its own name, the loader keeps whichever copy it meets first.
auditwheel repair --exclude libgomp.so.1 -w "$work/repaired" "$work"/plain/*.whl
wheel unpack -d "$work/tree" "$work"/repaired/*.whl
cp "$("${CXX:-c++}" -print-file-name=libgomp.so.1)" "$work"/tree/*/sluice_gpu.libs/
# The licences of what is bundled or compiled in.
licences=$(echo "$work"/tree/*/*.dist-info)/licenses/bundled
mkdir -p "$licences"
for package in libcli11-dev libdnnl-dev libfmt-dev libgomp1 libprotobuf-dev libspdlog-dev \
  libyaml-cpp-dev nlohmann-json3-dev; do
  cp "/usr/share/doc/$package/copyright" "$licences/$package"
done
for package in nanobind onnx; do
  cat .venv/lib/python*/site-packages/"$package"-*.dist-info/licenses/* > "$licences/$package"
done
rm -f dist/sluice_gpu-*.whl
mkdir -p dist
wheel pack -d dist "$work"/tree/*
