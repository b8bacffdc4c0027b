"""The Make targets. Their variables arrive in the environment, so no shell reads them."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from engine.cli import command, new_task
from engine.config import annotations, project
from engine.errors import InputError
from engine.storage import files, folders


def main(argv: list[str]) -> None:
    (target,) = argv
    config, run = os.environ.get("CONFIG"), os.environ.get("RUN")
    example = f"{os.environ.get('TASK')}.yaml"
    try:
        args = shlex.split(os.environ.get("ARGS", ""))
    except ValueError as error:
        raise InputError(f"ARGS: {error}.") from None
    match target:
        case "train":
            folder = [f"--run-dir={run}"] if run else []
            _become("train.py", f"--config={config or f'configs/{example}'}", *folder, *args)
        case "sweep":
            folder = [f"--sweep-dir={run}"] if run else []
            default = f"configs/{example}" if _has_space(args) else f"configs/sweeps/{example}"
            _become("sweep.py", f"--config={config or default}", *folder, *args)
        case "resume":
            run = run or _newest()
            script = "sweep.py" if folders.is_sweep(command.path(run)) else "train.py"
            _become(script, f"--resume={run}", *args)
        case "evaluate" | "predict":
            _become(f"{target}.py", run or _newest(), *args)
        case "compare":
            _become("compare.py", *([run] if run else []), *args)
        case "export":
            run = run or _newest()
            is_named = any(word.startswith(("-o", "--output")) for word in args)
            output = [] if is_named else [f"--output={command.path(run) / 'model.onnx'}"]
            _become("export.py", run, *output, *args)
        case "doctor":
            _become("doctor.py", *([f"--config={config}"] if config else []), *args)
        case "tensorboard":
            logs = f"--logdir={run or 'runs'}"
            _become("-m", "tensorboard.main", "--host=127.0.0.1", logs, *args)
        case "report":
            from engine.report.page import write_report

            print(write_report(command.path(run or _newest())))
        case "schema":
            for name in project.task_names():
                print(_write_schema(name))
        case "task":
            name = os.environ.get("NAME", "")
            new_task.copy_task(name, os.environ.get("FROM") or "starter")
            try:
                _write_schema(name)
            except InputError as error:  # a package is missing
                print(f"{error}\nThen run: make schema", file=sys.stderr)


def _become(*arguments: str) -> NoReturn:
    print(shlex.join(["python", *arguments]), file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, *arguments])


def _has_space(args: list[str]) -> bool:
    """Tell whether ARGS holds a search space, which then replaces the example sweep's."""
    from engine.sweep.search.space import parse_space

    try:
        return any(parse_space(word.partition("=")[2]) for word in args)
    except ValueError:
        return True  # sweep.py says what is wrong with it


def _newest() -> str:
    records = [*Path("runs").glob("*/run.json"), *Path("runs").glob("*/sweep.json")]
    if not records:
        raise InputError("There is no run in runs/. Name a folder with RUN=.")
    return str(max(records, key=os.path.getmtime).parent)


def _write_schema(name: str) -> Path:
    from engine.task.discovery import config_type, find_task

    (folder := project.PROJECT / "configs" / "schemas").mkdir(exist_ok=True)
    schema = annotations.json_schema(config_type(find_task(name)))
    files.write_text(folder / f"{name}.json", json.dumps(schema, indent=1) + "\n")
    return folder / f"{name}.json"


if __name__ == "__main__":
    command.run(main)
