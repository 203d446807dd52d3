# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow sweep signatures lint benchmark experiment gpu-wheels gpu gpu-test install

demo: install
	$(BIN)/tim demo $(ARGS)

test: install
	$(PYTEST) -m "not slow and not sweep" $(ARGS)

test-slow: install
	tests/engines/install.sh $(VENV)
	$(PYTEST) -m "slow and not sweep" $(ARGS)

# The table is written even where a test fails, and says so.
sweep: signatures
	rm -rf build/sweep; status=0; \
	$(PYTEST) -m sweep --junitxml build/sweep/sweep.xml $(ARGS) || status=1; \
	$(PYTEST) -m "not sweep" tests/engines --junitxml build/sweep/engines.xml $(ARGS) || status=1; \
	$(BIN)/python -m tests.support_table build/sweep/*.xml && exit $$status

signatures: install
	tests/engines/install.sh $(VENV) $(basename $(notdir $(wildcard tests/engines/packages/*)))
	$(BIN)/python -m tests.engines.signatures

# mypy and import-linter have to find adapters/ under the name that it is installed as.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../../adapters build/typing/tim_adapters
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-logo --cache-dir build/imports
	MYPYPATH=build/typing $(BIN)/mypy -p tim_plugin -p tim_adapters -p hydra_plugins -p benchmarks

benchmark: install
	$(BIN)/python -m benchmarks.cost
	$(BIN)/python -m benchmarks.cost --growth
	$(BIN)/python -m benchmarks.cost.driver
	$(BIN)/python -m benchmarks.corrections
	$(BIN)/python -m benchmarks.fingerprint
	$(BIN)/python -m benchmarks.functions
	$(BIN)/python -m benchmarks.step_overhead --model distilbert/distilgpt2 --steps 5
	$(BIN)/python -m benchmarks.routing
	$(BIN)/python -m benchmarks.head
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.precision
	$(BIN)/python -m benchmarks.proxy
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.exact
	$(BIN)/python -m benchmarks.exact_memory
	$(BIN)/python -m benchmarks.exact_counts
	$(BIN)/python -m benchmarks.doctor.accuracy --architectures llama gpt_neox mixtral --healthy 104
	$(BIN)/python -m benchmarks.doctor.live faults
	$(BIN)/python -m benchmarks.doctor.live split
	$(BIN)/python -m benchmarks.commands

experiment: install
	$(BIN)/python -m benchmarks.collapse $(ARGS)

# On any machine with a network: the few wheels that a bare GPU machine lacks.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(ARGS)

# With a torch that has CUDA, and no install: make gpu PYTHON=/path/to/python
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

# Needs this project and pytest installed, and for real runs veRL and an engine.
gpu-test:
	$(PYTHON) -m pytest tests/gpu $(ARGS)

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info[:2] in ((3, 11), (3, 12)) else "The pinned environment needs Python 3.11 or 3.12: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch and veRL into $(VENV), which takes a few minutes. Log: $(VENV)/pip.log"
	@$(BIN)/pip install -c constraints.txt torch==2.13.0 -e '.[dev]' >$(VENV)/pip.log 2>&1 || { tail -n 30 $(VENV)/pip.log; exit 1; }
	@touch $@
