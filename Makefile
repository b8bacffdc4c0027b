TEMPLATE := {{cookiecutter.project_slug}}
DEVICE := cpu

# These reach Python as they were typed: neither make nor a shell expands them.
override HAVE := $(value HAVE)
override PYTHON_VERSION := $(value PYTHON_VERSION)
export HAVE PYTHON_VERSION

ifdef PYTHON
READY :=
INSTALLER := $(PYTHON)
else
PYTHON := $(CURDIR)/.venv/bin/python
READY := .venv/installed
INSTALLER := python3
endif

# Running the template folder in place must leave nothing there to be copied into projects.
export RUFF_NO_CACHE := true

# The project's settings have ruff skip the engine, unless it is named.
ENGINE := "$(TEMPLATE)/engine"
LINT_IMPORTS = "$(PYTHON)" -c "from importlinter.cli import lint_imports_command as main; main()" --no-cache

.PHONY: help setup wheels demo test test-slurm test-gpu lint generated bench soak

help:
	@echo "make demo       generate demo/, train in it and run a small sweep"
	@echo "make test       run the tests"
	@echo "make test-slurm run the tests of Slurm jobs, on a cluster that they start on loopback"
	@echo "make test-gpu   run the checks and a short benchmark on a GPU; CHECK_DEVICE=cpu tries their code"
	@echo "make wheels     gather what test-gpu needs and a machine with no network lacks: HAVE=, PYTHON_VERSION="
	@echo "make lint       ruff, mypy and the direction of imports"
	@echo "make generated  update the config reference"
	@echo "make bench      run the benchmarks; DEVICE=cuda compares with the peers on a GPU"
	@echo "make soak       kill and resume training 1,000 times"
	@echo "Each installs into .venv first. PYTHON= names the absolute path of another interpreter."

# wheels/ holds only what test-gpu needs, so that it is small enough to take along.
define REQUIREMENTS
import sys, tomllib
own = tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"][sys.argv[1]]
project = tomllib.load(open("$(TEMPLATE)/pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"].values() if sys.argv[1] == "dev" else []
print(*own, *project["dependencies"], *sum(extras, []), sep="\n")
endef
export REQUIREMENTS

# Takes a dependency group, and the arguments of install.py.
INSTALL = list=$$(mktemp) && trap 'rm -f "$$list"' EXIT && "$(INSTALLER)" -c "$$REQUIREMENTS" $(1) > "$$list" \
	&& "$(INSTALLER)" "$(TEMPLATE)/engine/install.py" $(2) -r "$$list"

.venv/installed: pyproject.toml $(TEMPLATE)/pyproject.toml
	@$(call INSTALL,$(if $(wildcard wheels),gpu,dev),setup --venv .venv)

setup: $(READY)

wheels:
	@$(call INSTALL,gpu,wheels)

demo: $(READY)
	test -d demo || "$(PYTHON)" -m cookiecutter . --no-input project_name=Demo
	$(MAKE) -C demo train PYTHON="$(PYTHON)"
	$(MAKE) -C demo sweep PYTHON="$(PYTHON)"
	@echo "The run and the sweep are in $(CURDIR)/demo/runs. Open report.html in the sweep's folder."

test: $(READY)
	"$(PYTHON)" -m pytest -n 3 --dist worksteal --ignore tests/slurm

test-slurm: $(READY)
	"$(PYTHON)" -m pytest -n 3 --dist worksteal tests/slurm

# Time on a card is scarce, so a failed check does not keep the benchmark from running.
test-gpu: $(READY)
	@(cd "$(TEMPLATE)" && "$(PYTHON)" tests/gpu_table.py -p no:cacheprovider); checks=$$?; \
		"$(PYTHON)" benchmarks/gpu_speed.py && exit $$checks

lint: $(READY)
	"$(PYTHON)" -m ruff check . $(ENGINE)
	"$(PYTHON)" -m ruff format --check . $(ENGINE)
	"$(PYTHON)" -m mypy
	cd "$(TEMPLATE)" && "$(PYTHON)" -m mypy --cache-dir ../.mypy_cache --config-file ../project-checks.toml
	cd "$(TEMPLATE)" && $(LINT_IMPORTS) --config ../project-checks.toml

generated: $(READY)
	PYTHONPATH="$(TEMPLATE)" "$(PYTHON)" tests/reference.py

bench: $(READY)
	"$(PYTHON)" benchmarks/training_speed.py --device $(DEVICE)
	"$(PYTHON)" benchmarks/large_models.py
	"$(PYTHON)" benchmarks/lora_speed.py
	"$(PYTHON)" benchmarks/branching.py
	"$(PYTHON)" benchmarks/accuracy.py
	"$(PYTHON)" benchmarks/busy_machine.py
	"$(PYTHON)" benchmarks/sweep_cost.py
	"$(PYTHON)" benchmarks/sweep_leak.py
	"$(PYTHON)" benchmarks/halving.py replay live
	"$(PYTHON)" benchmarks/taskset.py
	"$(PYTHON)" benchmarks/loader.py
	"$(PYTHON)" benchmarks/image_cache.py
	"$(PYTHON)" benchmarks/inference_memory.py
	"$(PYTHON)" benchmarks/large_runs.py
	"$(PYTHON)" benchmarks/many_runs.py
	"$(PYTHON)" benchmarks/graph_speed.py
	"$(PYTHON)" benchmarks/reversi.py
	"$(PYTHON)" benchmarks/tabular.py
	"$(PYTHON)" benchmarks/forecast.py
	"$(PYTHON)" benchmarks/recipe_scores.py

soak: $(READY)
	"$(PYTHON)" benchmarks/soak.py
