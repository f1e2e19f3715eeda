PYTHON ?= python3
CASES ?= ../shared/data
FAULTS ?= 100
SEED ?= 1
# How many test files run at once. Each worker starts a suite of its own.
WORKERS ?= 3
BIN := .venv/bin

.PHONY: install demo test test-fast test-faults test-torch test-gpu test-frameworks test-slurm test-dlrover image test-compose test-k8s lint format protos lock bench conformance

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trimtab needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	@touch $@

demo: install
	@$(BIN)/trimtab demo

test: install
	$(BIN)/pytest --numprocesses $(WORKERS) -m "not alone"
	$(BIN)/pytest -m alone

test-fast: install
	$(BIN)/pytest --numprocesses 2 -m "not server and not slow"

# The long form of the fault test: one of each process, and then everything replicated.
test-faults: install
	$(BIN)/python -m tests.faults --faults $(FAULTS) --seed $(SEED)
	$(BIN)/python -m tests.faults --faults $(FAULTS) --seed $(SEED) --replicated

# PyTorch is no dependency of ours. Any build of this version will do; the CPU one is enough.
test-torch: install
	$(BIN)/python -m pip install --quiet --constraint requirements.lock torch==2.13.0
	$(BIN)/pytest tests/torch

# Needs an NVIDIA GPU, and two for NCCL. With DEVICE=cpu it only tries out its own scripts.
DEVICE ?= cuda
test-gpu: install
	$(BIN)/python -m pip install --quiet --constraint requirements.lock torch==2.13.0
	TEST_DEVICE=$(DEVICE) $(BIN)/pytest -rs tests/gpu

# The frameworks have an environment of their own, which holds nothing of ours.
.venv-frameworks/.installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --quiet torch==2.13.0
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 .venv-frameworks/bin/python -m pip install --quiet --requirement $<
	@touch $@

test-frameworks: install .venv-frameworks/.installed
	$(BIN)/pytest tests/frameworks

# Needs Debian's slurmctld, slurmd, slurm-client and munge. It starts daemons of its own.
test-slurm: install .venv-frameworks/.installed
	$(BIN)/pytest tests/slurm

# DLRover's own client, without the rest of DLRover's dependencies.
test-dlrover: install
	$(BIN)/python -m pip install --quiet --no-deps dlrover==0.6.1 Deprecated==1.3.1 wrapt==2.5.2
	$(BIN)/pytest tests/brain/dlrover

image:
	docker build --tag trimtab:dev .

# These two need the image of `make image`: in the Docker engine, or in KUBECONFIG's cluster.
test-compose: install
	$(BIN)/pytest tests/compose

test-k8s: install
	$(BIN)/pytest tests/k8s

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff check --preview --select PLC2701 libs services
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/generate_protos.py --check

format: install
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format

protos: install
	$(BIN)/python tools/generate_protos.py

# Needs uv. Keeps the pinned versions that still fit pyproject.toml.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

conformance: install
	$(BIN)/python -m conformance $(CASES)

bench: install .venv-frameworks/.installed
	$(BIN)/python -m benchmarks.sdk
	$(BIN)/python -m benchmarks.fanout
	$(BIN)/python -m benchmarks.spans
	$(BIN)/python -m benchmarks.many_jobs
	$(BIN)/python -m benchmarks.attribution
	$(BIN)/python -m benchmarks.diagnosis
	$(BIN)/python -m benchmarks.diff
	$(BIN)/python -m benchmarks.failures
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.speedup
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.ingest
	$(BIN)/python -m benchmarks.brain
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.console
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.teams
	$(BIN)/python -m benchmarks.sizing $(CASES)/sizing/tasks.csv
	$(BIN)/python -m benchmarks.search $(CASES)/tuning
	$(BIN)/python -m benchmarks.winners
	$(BIN)/python -m benchmarks.model_server
	$(BIN)/python -m benchmarks.early_stopping $(if $(GGUF),--model $(GGUF))
	$(if $(GGUF),$(BIN)/python -m benchmarks.llm_tuning $(GGUF),@echo "GGUF=FILE also tunes llama.cpp")
	$(BIN)/python -m benchmarks.llm_load
	$(BIN)/python -m benchmarks.trace_files $(CASES)/gpu-traces
