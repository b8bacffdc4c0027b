"""Imported by the tests' warm process, so that its forks find the project's engine loaded."""

import importlib
import os

import harness

harness.switch_to(os.environ["WARM_PROJECT"])
for name in ("engine.cli.train", "engine.runner.train"):
    importlib.import_module(name)
