"""The project's folder, and the tasks in it, found without importing them."""

from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


def task_module(name: str) -> str:
    """Return the module that `task:` names. A task hides a recipe of the same name."""
    return f"tasks.{name}" if name in task_names() else f"recipes.{name}"


def task_names(package: str = "tasks") -> list[str]:
    folder = PROJECT / package
    modules = [path.stem for path in folder.glob("*.py")]
    packages = [path.parent.name for path in folder.glob("*/__init__.py")]
    return sorted(name for name in modules + packages if not name.startswith(("_", ".")))
