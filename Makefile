PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST := $(VENV)-newest
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
# One thread for each test process, and at most 8 processes: more would crowd a shared GPU.
# Each starts on a run of neighbouring tests, which share fixtures.
PYTEST_FLAGS := -q -n auto --maxprocesses 8 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)

.PHONY: run test test-full test-newest test-gpu sanitize lint models bench

run: $(VENV)/installed
	$(BIN)/torchweld generate "$(MODEL)" "$(PROMPT)" --quant fp8

test: $(VENV)/installed
	$(PYTEST)

# With every case of the sweeps, and the other tests marked `full`.
test-full: $(VENV)/installed
	$(PYTEST) -m ""

# A sample that uses all of src/torchweld/_compat, on the newest PyTorch and transformers that install.
test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/pip freeze --exclude-editable | grep -E '^(torch|triton|transformers)\b'
	OMP_NUM_THREADS=1 $(NEWEST)/bin/pytest $(PYTEST_FLAGS) -m "not gpu" @tests/newest.txt

test-gpu: $(VENV)/installed
	$(PYTEST) -m gpu

# Without PyTorch's allocator, each tensor has bounds of its own.
sanitize: $(VENV)/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=torchweld \
		$(BIN)/python -m pytest -q -m gpu tests/_kernels --ignore tests/_kernels/test_all_reduce_kernel.py \
		-k "ragged or strided or wide_rows or (kernels_meet and bf16) or an_epilogue"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the table in docs/models.md.
models: $(VENV)/installed
	$(BIN)/python tests/model_table.py

bench: $(VENV)/installed
	$(BIN)/torchweld bench kernels

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(PIP_FLAGS) --constraint constraints.txt --editable ".[dev,integrations]"
	touch $@

$(NEWEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install $(PIP_FLAGS) --upgrade torch transformers --editable ".[dev]"
	touch $@
