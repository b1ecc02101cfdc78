PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Most tests are too small for a second thread, so each core gets a process.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: setup demo test test-ci test-long lint docs bench gpu-check real-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("videodit needs Python 3.11 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(INSTALL) --editable '.[test,lint]'
	touch $@

# A CUDA build of torch brings its own Triton. A CPU build needs one to check the GPU kernels.
# flashinfer is only there for its signatures, so it goes apart and without its CUDA packages.
# So do the independent readers and writers that the tests compare with, which would bring more,
# and the serving engines, whose kernels the tests replace.
.venv/installed-ci: .venv/installed tests/engines/requirements.txt
	$(INSTALL) --editable '.[test-ci]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) triton==3.9.0
	$(BIN)/python -c 'import flashinfer' 2>/dev/null || $(INSTALL) --no-deps --target .venv/flashinfer \
		--upgrade flashinfer-python==0.7.8 apache-tvm-ffi==0.1.16 nvidia-ml-py==13.620.70 tabulate==0.10.0
	$(INSTALL) --no-deps --target .venv/readers --upgrade comfy-kitchen==0.2.44 torch-fidelity==0.4.0 \
		nvidia-modelopt==0.49.0 pulp==3.3.2 nvidia-ml-py==13.620.70
	$(INSTALL) --no-deps --no-compile --target .venv/engines/vllm-omni --upgrade vllm==0.30.0 vllm-omni==0.30.0
	$(INSTALL) --no-deps --no-compile --target .venv/engines/sglang --upgrade sglang==1.0.1
	$(INSTALL) --no-deps --target .venv/engines/common --upgrade --requirement tests/engines/requirements.txt
	touch $@

demo: setup
	$(BIN)/python train.py model=wan precision=nvfp4_qat

test: setup
	$(PYTEST)

test-ci: .venv/installed-ci
	$(PYTEST) -m 'ci and not long'

test-long: .venv/installed-ci
	$(BIN)/python -m pytest -m long -s

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/videodit bench

docs: setup
	$(BIN)/python tools/config_reference.py

real-check: setup
	$(BIN)/python -m tools.real_check '$(or $(MODEL),t2v-1.3b)' $(ARGS)

# Without .venv it takes the machine's own packages, so that it keeps the torch that is there.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tools/gpu_check.py
