"""These tests find the configs and tasks by themselves, so yours are tested as you add them."""

from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def in_project(monkeypatch):
    """Paths in configs are relative to where the commands are run."""
    monkeypatch.chdir(PROJECT)
