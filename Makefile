# `make run` and `make test` each set up all they need, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
OPENCL = $(if $(wildcard $(VENV)/pocl),OCL_ICD_VENDORS=$(abspath $(VENV))/pocl/etc/OpenCL/vendors)

# CUDA 13 needs driver 580 and cards from 7.5. With no NVIDIA driver this is empty.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' '/^[0-9]/ { found = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } END { if (found) print old ? "cuda12" : "cuda13" }')

.PHONY: run test test-clients test-llama-cpp test-opencl test-compile test-arm test-windows lint docs bench

run: $(VENV)/.run
	$(BIN)/gpucore demo

# Pass pytest options in ARGS, such as ARGS=--require-gpu or ARGS="-m slow".
# Each worker has a core, so the references keep to one thread.
test: $(VENV)/.test
	$(OPENCL) OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

# These two download a real model of 2.7 GB.
test-clients: $(VENV)/.test
	$(INSTALL) --group clients
	$(BIN)/pytest -m slow tests/serve/test_frameworks.py tests/test_examples.py $(ARGS)

# It needs llama.cpp's programs on the PATH, and its source folder in LLAMA_CPP.
test-llama-cpp: $(VENV)/.test
	$(INSTALL) --group peers
	$(OPENCL) $(BIN)/pytest -m slow tests/models tests/llm/test_real_model.py $(ARGS)

# Intel's OpenCL for processors (900 MB): as it is, and then within the limits of the smallest GPUs.
INTEL := OCL_ICD_VENDORS=$(abspath $(VENV))/intel/lib/libintelocl.so
SMALL_GPU := $(INTEL) CL_CONFIG_CPU_FORCE_LOCAL_MEM_SIZE=28KB PYTEST_PLUGINS=support.small_gpu
# It can take minutes to compile a GPU's kernels for one test.
CONFORMANCE := --timeout 1800 --pyargs gpucore.testing --backend opencl --hang-timeout 1800
ON_OPENCL := --timeout 1800 --require-opencl -k "opencl and not opencl_gpu" tests/ops/test_definitions.py \
	tests/ops/test_along_axes.py tests/search/test_exactness.py tests/embedding/test_embedder.py tests/llm/test_accuracy.py \
	tests/llm/test_int8_cache.py tests/llm/test_offload.py tests/plugins/opencl/test_small_gpus.py
test-opencl: $(VENV)/.test
	test -e $(VENV)/intel || $(INSTALL) --ignore-installed --prefix $(VENV)/intel intel-opencl-rt intel-cmplr-lib-rt
	$(INTEL) $(BIN)/pytest $(CONFORMANCE)
	$(INTEL) $(BIN)/pytest $(ON_OPENCL) tests/compiler/test_language.py tests/compiler/test_warps.py $(ARGS)
	$(SMALL_GPU) $(BIN)/pytest $(CONFORMANCE)
	$(SMALL_GPU) $(BIN)/pytest $(ON_OPENCL) $(ARGS)

# Every CUDA kernel, for each of these cards. An instruction that one lacks can compile to a call into the driver,
# which is slow and takes gigabytes.
ARCH ?= sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_120
test-compile: $(VENV)/.test
	rm -rf $(VENV)/kernels
	$(BIN)/gpucore compile --arch $(ARCH) --output $(VENV)/kernels.zip
	$(BIN)/python -m zipfile --extract $(VENV)/kernels.zip $(VENV)/kernels
	! grep --recursive --files-with-matches __cuda_syscall $(VENV)/kernels

# The CPU backend under QEMU and Wine, on Debian. ARGS, if any, are run in place of the usual tests.
test-arm test-windows:
	.ci/emulated $(@:test-%=%) $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files '*.cu' '*.cuh' 'gpucore/*.[ch]' 'docs/*.c' 'tests/capi/*.[ch]' 'tests/benchmarks/*.c' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference, from the docstrings.
docs: $(VENV)/.test
	$(INSTALL) --group docs
	$(BIN)/sphinx-build --quiet --fail-on-warning docs/reference docs/reference/html
	@echo "Open docs/reference/html/index.html"

bench: $(VENV)/.test
	$(INSTALL) --group peers --group bench
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(INSTALL) --editable ".[opencl,models,parquet,serve,ray,c-api]" --editable plugins/mock --group test --group lint $(if $(CUDA),,--group no-gpu)
	@# PyPI's PoCL cannot compile for the newest CPUs, and conda-forge's can.
	$(BIN)/python -c "import gpucore; exit(not gpucore.is_available('opencl'))" \
		|| "$$(command -v micromamba || command -v mamba || echo conda)" create --yes --quiet --prefix $(abspath $(VENV))/pocl \
			--override-channels --channel conda-forge pocl-cpu \
		|| echo "No OpenCL device works here, so its tests will skip. \`gpucore doctor\` says why."
	touch $@
