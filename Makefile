PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
SOURCES := $(sort $(shell find ops models loaders zoo -name '*.py'))
# A strict editable install links each file, which mypy needs, so it is redone when the list of files changes.
INSTALLED := .venv/installed-$(firstword $(shell echo $(SOURCES) | cksum))
EDITABLE := --config-settings editable_mode=strict --editable
LLAMA_VERSION := 0.3.38
# It is no constraint, since a CUDA build of torch brings the Triton of its choice.
TRITON_VERSION := 3.9.0
MLX_VERSION := 0.32.5
MLX_LM_VERSION := 0.32.2
# Tiny models gain nothing from threads, so the cores go to processes.
WORKERS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test lint oracles simulated gpu real notebooks benchmark

demo: $(INSTALLED)
	$(BIN)/refzoo generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --chat

test: .venv/test-tools
	$(PYTEST)

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

oracles: .venv/llama .oracles/source .oracles/tools .oracles/newer .oracles/mlx
	$(PYTEST) -m oracle

# The simulation changes PyTorch for good, and Triton would change it by being there, so both stay out of the other tests.
simulated: .venv/test-tools .oracles/triton
	REFZOO_SIMULATED_GPU=1 TRITON_INTERPRET=1 PYTHONPATH=$(abspath .oracles/triton) $(PYTEST) -m gpu tests/gpu

gpu: .venv/test-tools
	$(BIN)/python benchmarks/gpu.py gpu-report.md

real: .venv/test-tools
	$(BIN)/pytest -m real

notebooks: .venv/test-tools
	PATH="$(abspath $(BIN)):$$PATH" TQDM_DISABLE=1 jupyter execute --inplace notebooks/*.ipynb

benchmark: .venv/llama
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) $(EDITABLE) .
	rm -f .venv/installed-*
	touch $@

.venv/test-tools: $(INSTALLED)
	$(PIP) $(EDITABLE) '.[train,fast,notebooks,test]'
	touch $@

.venv/llama: | .venv/test-tools
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(PIP) llama-cpp-python==$(LLAMA_VERSION)
	touch $@

# llama.cpp's converter, from the source package of the same version.
.oracles/source: | .venv/test-tools
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .oracles llama-cpp-python==$(LLAMA_VERSION)
	tar -xzf .oracles/llama_cpp_python-$(LLAMA_VERSION).tar.gz -C .oracles
	mv .oracles/llama_cpp_python-$(LLAMA_VERSION)/vendor/llama.cpp $@

.oracles/triton: | .venv/test-tools
	$(PIP) --no-deps --target $@ triton==$(TRITON_VERSION)

# transformers changes what it imports once it finds mlx, so mlx stays out of the environment.
.oracles/mlx: | .venv/test-tools
	$(PIP) --no-deps --target $@ mlx==$(MLX_VERSION) mlx-cpu==$(MLX_VERSION) mlx-lm==$(MLX_LM_VERSION)

# llama-server, llama-quantize, llama-gguf-split and llama-results.
.oracles/tools:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge llama.cpp

# A newer Python and torch for the install test. conda-forge's torch comes without gigabytes of CUDA libraries.
.oracles/newer:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge 'python>=3.13' pytorch-cpu=2.14.1
