TEMPLATE := {{cookiecutter.project_slug}}
DEVICE := cpu

ifdef PYTHON
READY :=
else
PYTHON := $(CURDIR)/.venv/bin/python
READY := .venv/installed
endif

# Running the template folder in place must leave nothing there to be copied into projects.
export RUFF_NO_CACHE := true

LINT_IMPORTS = "$(PYTHON)" -c "from importlinter.cli import lint_imports_command as main; main()" --no-cache

.PHONY: help setup demo test test-gpu lint generated bench soak

help:
	@echo "make demo       generate demo/, train in it and run a small sweep"
	@echo "make test       run the tests"
	@echo "make test-gpu   run the checks that need a GPU"
	@echo "make lint       ruff, mypy and the direction of imports"
	@echo "make generated  update the JSON Schemas and the config reference"
	@echo "make bench      run the benchmarks; DEVICE=cuda compares with the peers on a GPU"
	@echo "make soak       kill and resume training 1,000 times"
	@echo "Each installs into .venv first. PYTHON= names the absolute path of another interpreter."

define REQUIREMENTS
import tomllib
own = tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["dev"]
project = tomllib.load(open("$(TEMPLATE)/pyproject.toml", "rb"))["project"]
print(*own, *project["dependencies"], *sum(project["optional-dependencies"].values(), []), sep="\n")
endef
export REQUIREMENTS

.venv/installed: pyproject.toml $(TEMPLATE)/pyproject.toml
	test -x "$(PYTHON)" || python3 -m venv .venv
	"$(PYTHON)" -c "$$REQUIREMENTS" > .venv/requirements.txt
	"$(PYTHON)" -m pip install -r .venv/requirements.txt
	touch $@

setup: $(READY)

demo: $(READY)
	test -d demo || "$(PYTHON)" -m cookiecutter . --no-input project_name=Demo
	$(MAKE) -C demo train PYTHON="$(PYTHON)"
	$(MAKE) -C demo sweep PYTHON="$(PYTHON)"
	@echo "The run and the sweep are in $(CURDIR)/demo/runs. Open report.html in the sweep's folder."

test: $(READY)
	"$(PYTHON)" -m pytest -n 2 --dist worksteal

test-gpu: $(READY)
	cd "$(TEMPLATE)" && "$(PYTHON)" -m pytest -p no:cacheprovider tests/test_gpu.py

lint: $(READY)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	cd "$(TEMPLATE)" && "$(PYTHON)" -m mypy --cache-dir ../.mypy_cache
	cd "$(TEMPLATE)" && $(LINT_IMPORTS)
	cd "$(TEMPLATE)" && $(LINT_IMPORTS) ../pyproject.toml

generated: $(READY)
	cd "$(TEMPLATE)" && "$(PYTHON)" -m engine.cli.make schema
	PYTHONPATH="$(TEMPLATE)" "$(PYTHON)" tests/reference.py

bench: $(READY)
	"$(PYTHON)" benchmarks/training_speed.py --device $(DEVICE)
	"$(PYTHON)" benchmarks/accuracy.py
	"$(PYTHON)" benchmarks/sweep_cost.py
	"$(PYTHON)" benchmarks/sweep_leak.py
	"$(PYTHON)" benchmarks/halving.py replay live live_on_files
	"$(PYTHON)" benchmarks/loader.py
	"$(PYTHON)" benchmarks/image_cache.py
	"$(PYTHON)" benchmarks/inference_memory.py
	"$(PYTHON)" benchmarks/large_runs.py
	"$(PYTHON)" benchmarks/many_runs.py
	"$(PYTHON)" benchmarks/graph_speed.py
	"$(PYTHON)" benchmarks/reversi.py
	"$(PYTHON)" benchmarks/tabular.py
	"$(PYTHON)" benchmarks/recipe_scores.py

soak: $(READY)
	"$(PYTHON)" benchmarks/soak.py
