# The task whose configs are used when CONFIG= is not given.
export TASK := {{ "image" if cookiecutter.tasks == "all" else cookiecutter.tasks }}

# These reach Python as they were typed: neither make nor a shell expands them.
override CONFIG := $(value CONFIG)
override RUN := $(value RUN)
override ARGS := $(value ARGS)
override NAME := $(value NAME)
override FROM := $(value FROM)
export CONFIG RUN ARGS NAME FROM

ifdef PYTHON
READY :=
else
PYTHON := .venv/bin/python
READY := .venv/installed
endif

COMMANDS := train resume sweep evaluate predict compare export report tensorboard doctor schema task
.PHONY: help setup test test-gpu lint clean $(COMMANDS)

help:
	@echo "make setup        make .venv and install; every target does this when it is missing"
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
	@echo "make test, make test-gpu, make lint"
	@echo "make clean        remove caches; never runs or data"
	@echo
	@echo "For resume, evaluate, predict, export and report, RUN= defaults to the newest in runs/."
	@echo "ARGS= passes on arguments: ARGS='optim.lr=0.01'."
	@echo "PYTHON= uses an environment that you already have."

.venv/installed: pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install -e ".[dev]"
	touch $@

setup: $(READY)
	$(if $(READY),,"$(PYTHON)" -m pip install -e ".[dev]")

$(COMMANDS): $(READY)
	@exec "$(PYTHON)" -m engine.cli.make $@

test: $(READY)
	"$(PYTHON)" -m pytest --ignore tests/test_gpu.py

test-gpu: $(READY)
	"$(PYTHON)" -m pytest tests/test_gpu.py

lint: $(READY)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$(PYTHON)" -c "from importlinter.cli import lint_imports_command as main; main()"

clean:
	rm -rf __pycache__ .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find engine recipes tasks tests -name __pycache__ -prune -exec rm -rf {} +
