PYTHON ?= python3
TORCH ?= torch==2.13.0
GPU_PYTHON_VERSION ?= 3.12
BIN := .venv/bin
OLDER_LIGHTNING := 2.4.0 2.5.6
CONDA_CREATE = "$$(command -v micromamba || command -v mamba || command -v conda)" create --quiet --yes \
	--override-channels --channel conda-forge
lowest = $(shell sed -nE 's/.*$(1)>=([0-9.]+)".*/\1/p' pyproject.toml)
LOWEST = $(shell sed -nE '/^dependencies/,/^dev = /s/.*"([a-z0-9]+)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
QUICK := tests/store tests/io/test_round_trip.py tests/io/test_sharing.py tests/manager tests/platforms/test_job_ids.py \
	tests/lightning/test_private_api.py tests/state/test_attributes.py tests/checks/test_batches.py \
	tests/session/test_attempt.py tests/test_callback.py tests/test_fixtures.py \
	tests/test_patches.py tests/test_structure.py

.PHONY: demo test test-quick test-exact test-lowest test-older-lightning test-libraries test-projects test-launchers test-sharded test-gpu gpu-packages test-clusters test-mount lint soak bench servers

demo: .venv/installed
	$(BIN)/lightning-preempt demo

# One more worker than two cores have, because many tests wait.
test: .venv/dev-installed servers
	$(BIN)/pytest -n 3 $(ARGS)

test-quick: .venv/dev-installed
	$(BIN)/pytest -n 2 -m "not server" $(QUICK) $(ARGS)

test-exact: .venv/dev-installed
	EVERY_BOUNDARY=1 $(BIN)/pytest -n 2 tests/state/test_exact.py tests/gpu/test_resume.py $(ARGS)

test-lowest: .tools/lowest/installed servers
	.tools/lowest/bin/python -m pytest -n 2 -m core $(ARGS)

test-older-lightning: .venv/dev-installed $(OLDER_LIGHTNING:%=.tools/lightning-%)
	set -e; for version in $(OLDER_LIGHTNING); do \
		PYTHONPATH=$(CURDIR)/.tools/lightning-$$version $(BIN)/pytest -n 2 -m core; \
	done

test-libraries: .tools/libraries/installed
	LIBRARIES=1 .tools/libraries/bin/pytest -n 2 tests/libraries $(ARGS)

test-projects: .tools/projects/installed
	PROJECTS=1 .tools/projects/bin/pytest -n 2 tests/projects $(ARGS)

test-launchers: .venv/dev-installed servers
	LAUNCHERS=1 $(BIN)/pytest -n 2 tests/cli/test_rehearse_command.py tests/cli/test_demo.py \
		tests/lightning/test_launchers.py tests/test_unattended.py tests/loop/test_promises.py \
		tests/io/test_exit.py $(ARGS)

test-sharded: .venv/dev-installed servers
	SHARDED=1 $(BIN)/pytest -n 2 tests/sharded tests/lightning/test_strategies.py $(ARGS)

# With the machine's own Python and torch. It installs nothing, so run `make gpu-packages` first, where there is a network.
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/.tools/gpu
test-gpu:
	$(PYTHON) -m pytest -n 4 --confcutdir tests/gpu tests/gpu $(ARGS)
	$(PYTHON) -m benchmarks.device

gpu-packages:
	rm -rf .tools/gpu
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --only-binary :all: --target .tools/gpu \
		--python-version $(GPU_PYTHON_VERSION) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--requirement tests/gpu/requirements.txt

test-clusters: .venv/dev-installed .tools/ray
	tests/clusters/run.sh

test-mount: .venv/dev-installed servers
	MOUNT=1 $(BIN)/pytest tests/faults/test_mount.py $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/dev-installed servers
	SOAK=1 $(BIN)/pytest -n 2 -rP --show-capture=stdout tests/faults tests/manager/test_state_machine.py \
		tests/io/test_deferred.py

bench: .venv/dev-installed servers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-installed: .venv/installed
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# A server that cannot be installed is no error here. Its tests skip with the reason, and fail where CI is set.
servers:
	-test -x .tools/azurite/node_modules/.bin/azurite-blob || npm install --silent --prefix .tools/azurite azurite@3
	-test -x .tools/minio/bin/minio || command -v minio || \
		$(CONDA_CREATE) --prefix $(CURDIR)/.tools/minio minio-server

# Each `name>=version` of pyproject.toml, at just that version. Python and a torch for the CPU come from conda-forge.
.tools/lowest/installed: pyproject.toml
	rm -rf .tools/lowest
	$(CONDA_CREATE) --prefix $(CURDIR)/.tools/lowest pip 'python=$(call lowest,requires-python = ")' \
		'pytorch==$(call lowest,"torch)=cpu_generic*' 'numpy==$(call lowest,"numpy)'
	.tools/lowest/bin/python -m pip install --quiet $(filter-out torch==%,$(LOWEST)) \
		pytest pytest-timeout pytest-xdist hypothesis omegaconf tensorboard gcp-storage-emulator
	.tools/lowest/bin/python -m pip install --quiet --no-deps --editable . 'torchdata==0.11.*'
	touch $@

# Lightning 2.4's progress bar fails on newer versions of Rich.
.tools/lightning-%: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ lightning==$* pytorch-lightning==$* 'rich<14'

.tools/libraries/installed: tests/libraries/requirements.txt
	$(PYTHON) -m venv .tools/libraries
	.tools/libraries/bin/pip install --quiet '$(TORCH)'
	.tools/libraries/bin/pip install --quiet --no-deps --requirement $< --editable .
	touch $@

.tools/projects/installed: tests/projects/requirements.txt
	$(PYTHON) -m venv .tools/projects
	.tools/projects/bin/pip install --quiet '$(TORCH)'
	.tools/projects/bin/pip install --quiet --requirement $< omegaconf --editable .
	touch $@

.tools/ray: | .venv/installed
	$(BIN)/pip install --quiet --target $@ 'ray[tune]'
