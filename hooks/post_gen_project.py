"""Remove the tasks that were not chosen, and the dependencies that only they need."""

import json
import re
import shutil
from pathlib import Path

# cookiecutter has checked this answer against the list of choices, so it is safe between quotes.
CHOICE = "{{ cookiecutter.tasks }}"
OPTIONAL_TASKS = ["image", "graph", "reversi", "tabular"]
# Tools leave these in the template's folder when they are run there.
CACHES = [f"{top}/**/__pycache__" for top in ("engine", "recipes", "tasks", "tests")]
CACHES += [
    "__pycache__",
    ".*_cache",
    ".hypothesis",
    "*.egg-info",
    "configs/schemas",
    "data",
    "runs",
]


def files_of(task: str) -> list[Path]:
    patterns = [f"tasks/{task}/**/*", f"tasks/{task}", f"configs/**/{task}*", f"docs/{task}.md"]
    return [path for pattern in patterns for path in sorted(Path().glob(pattern), reverse=True)]


def main() -> None:
    note = Path(".before-generation.json")
    existing = {Path(name) for name in json.loads(note.read_text())}
    note.unlink()
    for pattern in CACHES:
        for cache in list(Path().glob(pattern)):
            if cache not in existing:
                shutil.rmtree(cache)

    kept = {t for t in OPTIONAL_TASKS if CHOICE in (t, "all") or Path("tasks", t) in existing}
    unwanted = [task for task in OPTIONAL_TASKS if task not in kept]
    for path in (path for name in unwanted for path in files_of(name)):
        if path not in existing:
            path.rmdir() if path.is_dir() else path.unlink()

    pyproject = Path("pyproject.toml")
    text = re.sub(
        r'(?m)^ +".*",  # for the (.*) task\n',
        lambda line: line[0] if kept & set(line[1].split(" or ")) else "",
        pyproject.read_text(encoding="utf-8"),
    )
    pyproject.write_text(text, encoding="utf-8", newline="\n")
    print(f"Created {Path.cwd()}. In that folder, run `make train`.")


if __name__ == "__main__":
    main()
