"""The tasks that exist, and the keys that one declares, both found without importing it.

Importing a task takes seconds, because it imports torch. With its declarations alone, one quick
message can list the mistakes in the engine's sections and in the task's together.
"""

import ast
import functools
import sys
from pathlib import Path
from typing import Any

from engine.config.sections import Config, Section, Select

PROJECT = Path(__file__).resolve().parents[2]
# Pydantic would search every loaded module for the source of these classes.
_NO_DOCSTRINGS = ast.parse("model_config = {'use_attribute_docstrings': False}")


def task_names() -> list[str]:
    folder = PROJECT / "tasks"
    modules = [path.stem for path in folder.glob("*.py")]
    packages = [path.parent.name for path in folder.glob("*/__init__.py")]
    return sorted(name for name in modules + packages if not name.startswith(("_", ".")))


@functools.cache
def declared_config(task: str) -> type[Config] | None:
    """A copy of the task's config class without its methods, if that needs no other library."""
    folder = PROJECT / "tasks"
    files = [folder / f"{task}.py", folder / task / "config.py", folder / task / "__init__.py"]
    scope: dict[str, Any] = {"Config": Config, "Section": Section, "Select": Select}
    scope["__name__"] = "declared"
    try:
        module = ast.parse(next(file for file in files if file.exists()).read_bytes())
    except SyntaxError:
        return None
    for statement in filter(_is_declaration, module.body):
        try:
            exec(compile(ast.Module([statement], []), task, "exec"), scope)
        except Exception:  # it needs torch, as the task class does; only a section is missed
            bases = [scope.get(ast.unparse(base)) for base in getattr(statement, "bases", [])]
            if any(isinstance(base, type) and issubclass(base, Section) for base in bases):
                return None
    *parents, last = [v for v in scope.values() if isinstance(v, type) and issubclass(v, Config)]
    whole = parents and last.__pydantic_complete__ and all(issubclass(last, p) for p in parents)
    return last if whole else None


def _is_declaration(statement: ast.stmt) -> bool:
    light = {*sys.stdlib_module_names, "pydantic"}
    match statement:
        case ast.Import(names=names):
            return all(alias.name.partition(".")[0] in light for alias in names)
        case ast.ImportFrom(module=str(module), level=0):
            is_shared_keys = module.startswith("tasks._") and module.endswith(".config")
            return module.partition(".")[0] in light or is_shared_keys
        case ast.ClassDef():
            fields = [each for each in statement.body if isinstance(each, ast.AnnAssign)]
            statement.body = [*_NO_DOCSTRINGS.body, *fields]
            return True
        case ast.Assign(targets=[ast.Name()], value=ast.Constant() | ast.Subscript() | ast.BinOp()):
            return True  # constants and type aliases
    return False
