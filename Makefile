# Every target sets up what it needs: a virtual environment, the native library, and test fixtures.
PYTHON ?= python3
# A machine with a GPU builds for that GPU, and runs ONNX Runtime on it.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
CUDAARCHS ?= $(if $(GPU),native,80)
EXTRAS ?= export,$(if $(GPU),cuda,cpu)
LEAN_VERSIONS := 10.16.1.11 11.4.0.106
RTX_VERSION := 1.7.1.116
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Importing PyTorch without cached bytecode takes several times as long.
unexport PYTHONDONTWRITEBYTECODE
PIP := .venv/bin/python -m pip install --quiet --no-compile
PYTEST := .venv/bin/python -m pytest -q -n $(JOBS) --dist worksteal
CMAKE := .venv/bin/cmake
NATIVE_SOURCES = $(shell find plugins tests examples -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
LEAN := $(LEAN_VERSIONS:%=build/tensorrt-lean/%)

.PHONY: library demo test test-sanitized test-full lint format benchmarks wheel clean

library: .venv/installed build/nvcc
	PYTHONPATH=build/nvcc $(CMAKE) -B build/release -G Ninja -DTRT_PLUGINS_TEST_HOST=ON \
		-DCMAKE_CUDA_ARCHITECTURES="$(CUDAARCHS)" -DTRT_PLUGINS_CUDA=$(or $(TRT_PLUGINS_CUDA),ON) --log-level=WARNING
	$(CMAKE) --build build/release -j $(shell nproc)
	$(CMAKE) --install build/release --prefix trt_plugins >/dev/null

# make demo LEFT=left.png RIGHT=right.png
demo: library
	.venv/bin/python -m examples.demo $(if $(LEFT)$(RIGHT),"$$LEFT" "$$RIGHT")

test: library $(LEAN) build/tensorrt-rtx/$(RTX_VERSION)
	$(PYTEST) -m "not serial"
	$(if $(GPU),.venv/bin/python -m pytest -q -m serial)

test-sanitized: .venv/installed
	$(CMAKE) -B build/sanitized -G Ninja -DTRT_PLUGINS_TEST_HOST=ON -DTRT_PLUGINS_CUDA=OFF \
		-DTRT_PLUGINS_SANITIZE=ON -DCMAKE_BUILD_TYPE=None --log-level=WARNING
	$(CMAKE) --build build/sanitized -j $(shell nproc)
	TRT_PLUGINS_LIBRARY=build/sanitized/libtrt_plugins.so ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) -m "sanitized and not gpu"

# Install routes, version matrices and third-party models.
test-full: library $(LEAN) build/third-party/installed
	PYTHONPATH=build/third-party $(PYTEST) --dist loadgroup --full -m full

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/installed
	.venv/bin/ruff check --fix-only --quiet .
	.venv/bin/ruff format --quiet .
	@.venv/bin/clang-format -i $(NATIVE_SOURCES)

benchmarks: library
	.venv/bin/python -m benchmarks cpu $(if $(GPU),gpu real_shapes neighbours sweep training scaling overhead detection onnxruntime models networks detectors) --json benchmarks/results.json
	.venv/bin/python -m benchmarks.report

wheel:
	PYTHON="$(PYTHON)" .ci/wheel

clean:
	rm -rf build trt_plugins/lib trt_plugins/include demo_output

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade 'pip>=25.1'
	$(PIP) --group dev --editable '.[$(EXTRAS)]' --config-settings=wheel.cmake=false
	touch $@

# PyPI's nvcc, if the machine has no usable one. In .venv it would replace PyTorch's CUDA libraries.
build/nvcc: | .venv/installed
	missing=$$(.venv/bin/python cmake/nvcc.py) && { test -z "$$missing" || $(PIP) --target $@ "$$missing"; }

# NVIDIA's lean runtimes, which load plugins without a GPU. Their tests skip where there is no wheel.
build/tensorrt-lean/%: | .venv/installed
	$(PIP) --no-deps --target $@ tensorrt-lean-cu13-libs==$* tensorrt-lean-cu13-bindings==$* || test "$$(uname -m)" != x86_64

# A TensorRT builder that needs no GPU, and has no plugins.
build/tensorrt-rtx/%: | .venv/installed
	$(PIP) --no-deps --target $@ tensorrt-rtx-cu13-libs==$* tensorrt-rtx-cu13-bindings==$* || test "$$(uname -m)" != x86_64

build/third-party/installed: export/requirements.txt tests/full/requirements.txt | .venv/installed
	$(PIP) --no-deps --upgrade --target build/third-party $(addprefix -r ,$^)
	touch $@
