# Each target sets up .venv by itself, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# One more than CI has cores, since many tests wait for a server or a timeout.
WORKERS := --numprocesses 3 --dist loadfile
FLOORS := .tools/floors
DEEPSPEED := .tools/deepspeed
# Those whose outcome can depend on the versions: what reads and writes files, and what reaches into other libraries.
CORE_TESTS := formats tensors storage weights processors saving tools test_format_1.py test_format_2.py test_other_versions.py \
	test_trainer.py cli/test_train.py hooks/test_preemption.py journal/test_history.py remote/test_s3_runs.py \
	run/test_exact_resume.py run/test_loop.py run/test_override.py \
	state/test_round_trip.py state/test_ordinary_values.py state/test_checked_restore.py state/test_structure.py \
	state/audit/test_quiet.py $(patsubst %,data_order/test_%.py,random_state resumable through_run workers) \
	$(patsubst %,compat/test_%.py,ddp_buckets torch_dcp torch_modules torch_tensors training)

.PHONY: demo test test-stacks test-floors test-cluster test-gpu lint docs bench soak fuzz

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-stacks: .venv/.stacks $(DEEPSPEED)/.ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(WORKERS) tests/stacks $(ARGS)

# The core tests on the oldest versions that we support. Checkpoints go back and forth between there and .venv.
test-floors: $(FLOORS)/.ready .venv/.dev
	OMP_NUM_THREADS=1 OTHER_PYTHON=$(abspath $(BIN))/python $(FLOORS)/bin/python -m pytest $(WORKERS) \
		$(addprefix tests/,$(CORE_TESTS)) $(ARGS)

# A real SLURM, in namespaces of its own. It needs root, and skips without it.
test-cluster: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile tests/cluster $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/python -m pytest tests/gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build --strict

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.durability.soak --kills 1000

fuzz: .venv/.fuzz
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz $(ARGS)

.venv/.package: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[report]'
	touch $@

.venv/.dev: .venv/.package
	$(PIP) --editable '.[dev]'
	touch $@

.venv/.stacks: .venv/.dev
	$(PIP) --editable '.[stacks]'
	touch $@

# This step leaves the source folder alone, so it can run beside an install into .venv.
$(FLOORS)/.libraries: constraints-floors.txt
	test -x $(FLOORS)/bin/python || micromamba create --quiet --yes --prefix $(abspath $(FLOORS)) --channel conda-forge \
		python=3.10 'pytorch=2.6.0=cpu_generic*' numpy=1.26.4 pip
	$(FLOORS)/bin/python -m pip install --quiet --requirement constraints-floors.txt pytest-timeout pytest-xdist torchmetrics
	touch $@

$(FLOORS)/.ready: $(FLOORS)/.libraries pyproject.toml
	$(FLOORS)/bin/python -m pip install --quiet --constraint constraints-floors.txt --editable .
	touch $@

# Other libraries behave differently once they can import DeepSpeed, so it stays out of .venv, with what .venv lacks.
$(DEEPSPEED)/.ready: constraints.txt | .venv/.stacks
	rm -rf $(DEEPSPEED)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(PIP) --no-build-isolation --no-deps --target $(DEEPSPEED) \
		deepspeed hjson msgpack ninja py-cpuinfo
	touch $@

.venv/.docs: .venv/.package
	$(PIP) --editable '.[docs]'
	touch $@

.venv/.fuzz: .venv/.package
	$(PIP) --editable '.[fuzz]'
	touch $@
