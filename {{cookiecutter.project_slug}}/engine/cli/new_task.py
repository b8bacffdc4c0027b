"""`make task NAME=mine [FROM=recipe]`: a new task and its config, as copies to edit."""

import keyword
import re

from engine.config.project import PROJECT, task_names
from engine.errors import InputError, did_you_mean
from engine.storage import files


def copy_task(name: str, origin: str) -> None:
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]{0,99}", name) or keyword.iskeyword(name):
        raise InputError(
            "Give NAME= in ASCII letters, digits and _, beginning with a letter and no Python "
            f"keyword, as in: make task NAME=mine. It is {name!r}."
        )
    sources = {each: (f"tasks/{each}.py", f"configs/{each}.yaml") for each in task_names()}
    sources |= {
        each: (f"recipes/{each}.py", f"recipes/{each}.yaml") for each in task_names("recipes")
    }
    known = [each for each, pair in sources.items() if all((PROJECT / p).is_file() for p in pair)]
    if origin not in known:
        raise InputError(f"FROM= must be one of {', '.join(known)}.{did_you_mean(origin, known)}")
    made = [f"tasks/{name}.py", f"configs/{name}.yaml"]
    for path in [*made, f"tasks/{name}"]:
        if (PROJECT / path).exists():
            raise InputError(f"{path} exists already. Choose another NAME=.")

    code, config = ((PROJECT / path).read_text(encoding="utf-8") for path in sources[origin])
    config = re.sub(r"(?m)^task:.*", f"task: {name} # {made[0]}", config)
    config = re.sub(r"(?m)^# yaml-language-server:.*\n", "", config)
    config = f"# yaml-language-server: $schema=schemas/{name}.json\n{config}"
    for path, text in zip(made, (code, config), strict=True):
        files.write_text(PROJECT / path, text.replace(sources[origin][1], made[1]))
    print(f"Made {made[0]} and {made[1]}. Train it with: make train CONFIG={made[1]}")
