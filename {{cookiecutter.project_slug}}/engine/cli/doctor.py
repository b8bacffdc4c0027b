"""Show who holds the GPUs, what this machine leaves us, and what dead runs left behind."""

import shutil
import time

from engine.cli import command
from engine.config.layers import read_layers
from engine.config.load import parse
from engine.hardware import budget, load
from engine.process import orphans


def main(argv: list[str]) -> None:
    parser = command.parser_for("doctor.py", __doc__)
    add = parser.add_argument
    command.add_config(parser, "check its data, and try a step")
    add("--kill-orphans", action="store_true", help="end what this project's dead runs left")
    command.add_overrides(parser, "for the config")
    args = parser.parse_intermixed_args(argv)
    if args.overrides and not args.config:
        parser.error("KEY=VALUE needs -c")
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
        from engine.runner.checks import try_step

        print("", *args.config, sep="\n", flush=True)
        for name, finding in try_step(parsed).items():
            print(f"  {name}: {finding}")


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
