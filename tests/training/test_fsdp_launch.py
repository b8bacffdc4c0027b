"""FSDP under torchrun. tests/slurm has it under Slurm."""

from pathlib import Path

import test_ranks

from harness import record


def test_two_torchrun_nodes_give_the_weights_of_local_ranks(cli, monkeypatch):
    config = Path("fsdp.yaml")
    config.write_text(f"base: {cli.config('toy')}\nhardware: {{strategy: fsdp}}\n")
    monkeypatch.setattr(cli, "config", lambda _: config)
    cli.on_ranks(2, "train.py", "-c", config, "--run-dir", "local")
    test_ranks.test_torchrun_gives_the_weights_of_local_ranks(cli, Path("local"), nodes=2)
    (run,) = Path("runs").iterdir()
    assert record(run)["resolved"]["strategy"] == "fsdp"
