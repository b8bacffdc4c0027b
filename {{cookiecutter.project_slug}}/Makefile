# The task whose configs are used when CONFIG= is not given.
export TASK := {{ "image" if cookiecutter.tasks == "all" else cookiecutter.tasks }}

# These reach Python as they were typed: neither make nor a shell expands them.
override CONFIG := $(value CONFIG)
override RUN := $(value RUN)
override ARGS := $(value ARGS)
override NAME := $(value NAME)
override FROM := $(value FROM)
override EXTRAS := $(value EXTRAS)
override HAVE := $(value HAVE)
override PYTHON_VERSION := $(value PYTHON_VERSION)
export CONFIG RUN ARGS NAME FROM EXTRAS HAVE PYTHON_VERSION

ifdef PYTHON
READY :=
INSTALL := "$(PYTHON)" engine/install.py
else
PYTHON := .venv/bin/python
READY := .venv/installed
INSTALL := python3 engine/install.py --venv .venv
endif

COMMANDS := train resume sweep evaluate predict compare export report tensorboard doctor schema task
.PHONY: help setup wheels test test-gpu lint clean $(COMMANDS)

help:
	@echo "make setup        make .venv and install; every target does this when it is missing"
	@echo "make wheels       gather what a machine with no network lacks; see docs/installing.md"
	@echo "make train        train CONFIG=configs/$(TASK).yaml, in a new folder or in RUN="
	@echo "make sweep        sweep CONFIG=configs/sweeps/$(TASK).yaml, or a space given in ARGS="
	@echo "make resume       continue RUN=, a run or a sweep"
	@echo "make evaluate     score RUN="
	@echo "make predict      predict with RUN=, for the inputs in ARGS="
	@echo "make compare      list the runs in runs/, or the folders in RUN= and ARGS="
	@echo "make export       export RUN= as model.onnx in its folder, or as ARGS='-o FILE'"
	@echo "make report       write report.html for RUN="
	@echo "make tensorboard  show the curves of all runs, or of RUN="
	@echo "make doctor       show GPUs, budgets and leftover processes; try a step of CONFIG="
	@echo "make task         copy the starter, or the recipe FROM=, to tasks/ and configs/ as NAME="
	@echo "make schema       update the editor's completion after changing a task's keys"
	@echo "make test, make test-gpu, make lint; the last checks your code, not engine/"
	@echo "make clean        remove caches; never runs or data"
	@echo
	@echo "For resume, evaluate, predict, export and report, RUN= defaults to the newest in runs/."
	@echo "ARGS= passes on arguments: ARGS='optim.lr=0.01'."
	@echo "PYTHON= uses an environment that you already have."
	@echo "EXTRAS= adds to setup and wheels: EXTRAS=slurm,export."

# A task that cannot be imported must not keep the other targets from running.
SCHEMAS = -@"$(PYTHON)" -m engine.cli.make schema > /dev/null

.venv/installed: pyproject.toml
	@$(INSTALL) setup
	$(SCHEMAS)

setup:
	@$(INSTALL) setup
	$(SCHEMAS)

wheels:
	@$(INSTALL) wheels

$(COMMANDS): $(READY)
	@exec "$(PYTHON)" -m engine.cli.make $@

test: $(READY)
	"$(PYTHON)" -m pytest --ignore tests/test_gpu.py

test-gpu: $(READY)
	"$(PYTHON)" tests/gpu_table.py

lint: $(READY)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy

clean:
	rm -rf __pycache__ .mypy_cache .pytest_cache .ruff_cache
	find engine recipes tasks tests -name __pycache__ -prune -exec rm -rf {} +
