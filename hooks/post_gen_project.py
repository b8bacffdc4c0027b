"""Remove the tasks that were not chosen, and the dependencies that only they need."""

import json
import re
import shutil
from pathlib import Path

# cookiecutter has checked this answer against the list of choices, so it is safe between quotes.
CHOICE = "{{ cookiecutter.tasks }}"
OPTIONAL_TASKS = ["image"]


def files_of(task: str) -> list[Path]:
    patterns = [f"tasks/{task}/**/*", f"tasks/{task}", f"configs/**/{task}*", f"docs/{task}.md"]
    return [path for pattern in patterns for path in sorted(Path().glob(pattern), reverse=True)]


def main() -> None:
    note = Path(".before-generation.json")
    existing = {Path(name) for name in json.loads(note.read_text())}
    note.unlink()
    for top in ("engine", "tasks", "tests"):  # left by running the template folder in place
        for cache in list(Path(top).rglob("__pycache__")):
            shutil.rmtree(cache)
    shutil.rmtree("__pycache__", ignore_errors=True)

    pyproject = Path("pyproject.toml")
    text = pyproject.read_text(encoding="utf-8")
    for task in OPTIONAL_TASKS:
        if CHOICE in (task, "all") or Path("tasks", task) in existing:
            continue
        for path in files_of(task):
            if path not in existing:
                path.rmdir() if path.is_dir() else path.unlink()
        text = re.sub(rf'(?m)^ +".*",  # for the {task} task\n', "", text)
    pyproject.write_text(text, encoding="utf-8", newline="\n")
    print(f"Created {Path.cwd()}. In that folder, run `make train`.")


if __name__ == "__main__":
    main()
