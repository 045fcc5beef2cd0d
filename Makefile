PYTHON := .venv/bin/python
UNITY ?= ON
PART_TESTS := test-share test-compiler test-onnx test-npu test-docs
CXX_SOURCES = $(shell git ls-files -co --exclude-standard '*.c' '*.cpp' '*.h' '*.cu' '*.cuh')

.PHONY: setup build test lint format demo demo-npu bench wheel archive test-cluster test-archive test-installs test-sanitizers clean $(PART_TESTS)

setup: build

.venv/ready: requirements-dev.txt scripts/packages.txt
	scripts/setup.sh
	touch $@

build: .venv/ready
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable . \
	  -Cbuild-dir=build -Ccmake.define.SLUICE_TESTS=ON -Ccmake.define.CMAKE_UNITY_BUILD=$(UNITY) $(PIP_FLAGS)

test: build
	ctest --test-dir build --output-on-failure --parallel 2
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses 2 --dist loadfile
	scripts/sanitize.sh thread scheduler -k 'not storm and not sample and not damaged_image'

$(PART_TESTS): test-%: .venv/ready
	scripts/test-part.sh $*

test-sanitizers: build
	scripts/sanitize.sh address,undefined
	scripts/sanitize.sh thread

wheel: build
	scripts/wheel.sh

archive: .venv/ready
	scripts/archive.sh

test-cluster: build
	scripts/test-cluster.sh

test-archive: build
	scripts/test-archive.sh x86_64
	scripts/test-archive.sh aarch64

test-installs: wheel archive
	$(PYTHON) -m pytest --timeout 3600 tests/packaging/installs.py

lint: .venv/ready
	scripts/apt-install.sh clang-format-19
	clang-format-19 --dry-run --Werror $(CXX_SOURCES)
	$(PYTHON) -m ruff format --check --quiet
	$(PYTHON) -m ruff check --quiet
	$(PYTHON) -m mypy
	scripts/clang-tidy.sh

format: .venv/ready
	scripts/apt-install.sh clang-format-19
	clang-format-19 -i $(CXX_SOURCES)
	$(PYTHON) -m ruff check --quiet --select I --fix
	$(PYTHON) -m ruff format --quiet

demo:
	scripts/demo.sh

demo-npu: build
	$(PYTHON) -m bench.npu.demo

bench: build
	$(PYTHON) -m bench.sharing --overhead
	$(PYTHON) -m bench.sharing.agent
	$(PYTHON) -m bench.compiler
	$(PYTHON) -m bench.onnx
	$(PYTHON) -m bench.onnx.targets
	$(PYTHON) -m bench.npu speed

clean:
	rm -rf build dist
