"""Show the state of this machine, try or profile a config, or explain a step of a run."""

import contextlib
import shutil
import sys
import time

from engine.cli import command
from engine.config.layers import read_layers
from engine.config.load import parse
from engine.hardware import budget, load
from engine.process import orphans
from engine.runner.run_code import Choice, RunCode
from engine.storage.folders import RunFolder


def main(argv: list[str]) -> None:
    parser = command.parser_for("doctor.py", __doc__)
    add = parser.add_argument
    command.add_config(parser, "check its data, and try a step")
    add("--kill-orphans", action="store_true", help="end what this project's dead runs left")
    add("--profile", action="store_true", help="with -c: where an epoch's time and memory go")
    add("--step", type=int, metavar="N", help="with DIR: explain this step, as at a spike")
    command.add_code_choice(parser)
    replayed = "a run, to replay up to its first step that is not finite; keys for it or for -c"
    command.add_overrides(parser, replayed, "DIR | KEY=VALUE")
    args = parser.parse_intermixed_args(argv)
    if args.profile and not args.config:
        parser.error("--profile needs -c")
    if args.step is not None and (args.step < 1 or args.config or not args.overrides):
        parser.error("--step needs a run's folder, and counts from 1")
    if args.overrides and not args.config:
        first, *keys = args.overrides
        if "=" in first and not command.path(first).exists():
            parser.error("KEY=VALUE needs -c, or a run's folder before it")
        return _replay(RunFolder(command.path(first).absolute()), args.code, args.step, keys)
    parsed = parse(read_layers(args.config, args.overrides)[0]) if args.config else None
    disk = parsed.engine.output_dir if parsed else command.path(".").absolute()
    disk = next(folder for folder in (disk, *disk.parents) if folder.exists())

    _show_cores()
    print(f"RAM       {budget.free_memory_mb():,} MiB free for us")
    print(f"/dev/shm  {budget.free_shm_mb():,} MiB free")
    print(f"Disk      {shutil.disk_usage(disk).free // budget.MB:,} MiB free in {disk}")
    _show_orphans(args.kill_orphans)
    _show_gpus()
    if parsed:
        from engine.doctor.trial import try_config

        print("", *args.config, sep="\n", flush=True)
        for name, finding in try_config(parsed, args.profile).items():
            print(f"  {name}: {finding}")


def _replay(folder: RunFolder, choice: Choice, step: int | None, keys: list[str]) -> None:
    code = RunCode([folder], choice)
    with code.active(), contextlib.redirect_stdout(sys.stderr):  # The task may print.
        from engine.doctor.replay import replay

        findings = replay(folder, code.layers(folder), step, keys)
    print(findings)


def _show_cores() -> None:
    meter, cores = load.Meter(), budget.cpu_cores()
    time.sleep(0.5)
    held = meter.held_by_others()
    verdict = ", so runs will be slower" if held >= load.CROWDED * cores else ""
    print(f"CPU       {cores} cores for us; other programs hold {held:.1f}{verdict}")


def _show_orphans(kill: bool) -> None:
    found = orphans.find()
    print(f"Orphans   {len(found) or 'no'} process(es) left by this project's dead runs")
    for process, description in found.items():
        outcome = f": {'ended' if orphans.end(process) else 'could not be ended'}" if kill else ""
        print(f"  {description}{outcome}")
    if found and not kill:
        print("  End them with: python doctor.py --kill-orphans")


def _show_gpus() -> None:
    import torch

    from engine.training.devices import claims
    from engine.training.devices.choosing import torch_build

    found = claims.survey_for(build := torch_build())
    kind = f"CUDA {build.cuda}" if build.cuda else "ROCm" if build.is_rocm else "no CUDA"
    print(f"torch     {torch.__version__}, {kind}")
    mps = "; Apple's MPS is available" if torch.mps.is_available() else ""
    print(f"GPUs      {len(found.gpus) or f'none: {found.absence}'}{mps}")
    for gpu in found.gpus:
        print(f"  {claims.describe(gpu, found, build)}")
