"""Write the best model of a run or a sweep as a file that works without this project."""

import contextlib
import os
import sys
from pathlib import Path

from engine.cli import command
from engine.config import load
from engine.errors import InputError
from engine.runner.run_code import RunCode
from engine.storage.files import to_json
from engine.sweep.records.results import winning_run

SUFFIXES = (".onnx", ".pt2", ".safetensors", ".pth")


def main(argv: list[str]) -> None:
    parser = command.parser_for("export.py", __doc__)
    add = parser.add_argument
    add("dir", type=command.path, metavar="DIR", help=command.TRAINED)
    own = "as for predict.py; the file is then checked on these, and not on the run's example"
    add("inputs", nargs="*", default=[], metavar="INPUT", help=own)
    kinds = ".onnx or .pt2 for the task's forward(); .safetensors or .pth for the bare weights; "
    kinds += "FOLDER/ for the model's own save_pretrained()"
    add("-o", "--output", metavar="FILE", required=True, help=kinds)
    command.add_code_choice(parser)
    args = parser.parse_intermixed_args(argv)
    output = Path(os.path.expanduser(args.output))
    is_folder = args.output.endswith(("/", os.sep)) or (output.is_dir() and not output.suffix)
    _check_output(output, is_folder)
    folder = winning_run(args.dir)
    code = RunCode([folder], args.code)
    with code.active(), contextlib.redirect_stdout(sys.stderr):  # The task's output is no JSON.
        layers = code.layers(folder)
        parsed = load.parse(layers)

        from engine.export.start import export_run
        from engine.runner.loading import reserve_gpus

        reserve_gpus(parsed)
        description = export_run(folder, layers, output, args.inputs, is_folder)
    print(to_json(description))


def _check_output(output: Path, is_folder: bool) -> None:
    if not is_folder and output.suffix not in SUFFIXES:
        raise InputError(
            f"-o {output}: the name must end in one of {', '.join(SUFFIXES)}, or in / for a folder."
        )
    command.require_folder_of(output)
    if output.exists() and not (output.is_dir() if is_folder else output.is_file()):
        kind = "folder" if is_folder else "regular file"
        raise InputError(f"-o {output} is not a {kind}. Choose another name.")
