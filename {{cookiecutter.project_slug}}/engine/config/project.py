"""The project's folder, and the tasks in it, found without importing them."""

from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


def task_names() -> list[str]:
    folder = PROJECT / "tasks"
    modules = [path.stem for path in folder.glob("*.py")]
    packages = [path.parent.name for path in folder.glob("*/__init__.py")]
    return sorted(name for name in modules + packages if not name.startswith(("_", ".")))
