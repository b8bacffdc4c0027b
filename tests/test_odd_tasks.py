import shutil
from pathlib import Path

import pytest
import torch

from harness import assert_same_run, record

RUN = Path("run")
ODD = "task=odd"


@pytest.mark.parametrize(("kind", "devices"), [("experts", 2), ("max_norm", 1)])
def test_unused_layers_and_self_changing_embeddings_resume_exactly(cli, kind, devices):
    same = [ODD, f"hardware.devices={devices}", "optim.l2=0"]
    cli.train("toy", "whole", *same, ODD=kind)
    cli.train("toy", RUN, *same, ODD=kind, TOY_SIGNAL="train:5:15", status=143)
    cli.run("train.py", "--resume", RUN, "loader.num_workers=auto", ODD=kind)
    assert_same_run(RUN, Path("whole"))


def test_the_other_ranks_wait_for_a_slow_save(cli):
    options = {"ODD": "slow_save", "TOY_SIGNAL": "train:6:15", "TOY_RANK": 1, "status": 143}
    assert "--resume" in cli.train("toy", RUN, ODD, "hardware.devices=2", **options).err
    assert torch.load(RUN / "last.pt")["step"] == 2


def test_a_tasks_own_process_pool_can_be_terminated(cli):
    process = cli.start("train.py", "-c", cli.config("toy"), ODD, "train.epochs=1", ODD="pool")
    assert "Traceback" not in process.wait(seconds=60).err


def test_a_slow_first_step_does_not_mislead_the_loader(cli):
    waiting = ["loader.num_workers=auto", "data.wait=0.004", "train.epochs=1"]
    cli.train("toy", RUN, ODD, *waiting, ODD="cold_start")
    assert record(RUN)["resolved"]["num_workers"] > 1


def test_a_task_may_use_torchs_newer_tf32_switch(cli):
    assert cli.train("toy", RUN, ODD, "train.epochs=1", ODD="new_tf32_api").result["metrics"]


def test_a_metric_that_only_the_whole_split_shows_can_select(cli):
    cli.train("toy", RUN, ODD, "select={metric: val/share_1_of_21, mode: max}", "train.epochs=1")
    assert record(RUN)["metrics"]["val/share_1_of_21"] == 1


def test_a_sweep_in_which_nothing_trained_goes_on_after_a_fix_in_the_task(cli):
    with_task(cli, "0.8).long()", "0.8).long() + self.config.data.samples // 2000")
    cli.sweep("starter", "sweep", "seed=1,2", "train.epochs=1", status=1)
    task = cli.project / "tasks" / "starter.py"
    task.write_text(task.read_text().replace("= 2000", "= 200"))
    assert "trial 1: seed=2" in cli.run("sweep.py", "--resume", "sweep", "--dry-run").out
    assert cli.run("sweep.py", "--resume", "sweep", "--retry-failed").result["best"]


def test_sparse_gradients_work_with_plain_sgd_and_are_refused_otherwise(cli):
    assert "Sparse gradients" in cli.train("toy", RUN, ODD, ODD="sparse", status=2).err
    cli.train("toy", RUN, ODD, "optim={name: sgd, l2: 0}", "train.epochs=1", ODD="sparse")


def test_a_model_that_insists_on_its_version_loads_again():
    from torchvision.models import mnasnet0_5

    from engine.training import checkpoint
    from engine.training.weights import init_from

    source, loaded, started = mnasnet0_5(), mnasnet0_5(), mnasnet0_5()
    checkpoint.save(Path("best.pt"), {"model": source.state_dict()})
    loaded.load_state_dict(checkpoint.load(Path("best.pt"))["model"])
    init_from(started, Path())
    torch.testing.assert_close(
        [loaded.state_dict(), started.state_dict()], [source.state_dict()] * 2
    )


def with_task(cli, old, new):
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    task = cli.project / "tasks" / "starter.py"
    assert old in task.read_text()
    task.write_text(task.read_text().replace(old, new))


def test_declarations_that_need_torch_are_left_to_the_real_class(cli):
    common = (
        "class Common(Config):\n    pass\n\n\nclass StarterConfig(Common):\n    x: float = torch.pi"
    )
    with_task(cli, "class StarterConfig(Config):", common)
    assert "x: 2.0" in cli.train("starter", RUN, "x=2", "--dry-run").out


def test_a_task_can_give_the_direction_of_its_own_metric(cli):
    with_task(cli, 'Select(metric="val/accuracy")', 'Select(metric="val/score", mode="max")')
    assert "mode: max" in cli.train("starter", RUN, "select.metric=val/score", "--dry-run").out


def test_a_forgotten_config_annotation_is_named(cli):
    with_task(cli, "    config: StarterConfig\n", "")
    assert "`config: StarterConfig`" in cli.train("starter", RUN, status=2).err


def test_a_default_that_would_not_load_back_is_refused_before_training(cli):
    with_task(
        cli, "samples: PositiveInt = 2000", 'samples: int = 99\n    cap: float = float("inf")'
    )
    assert "data.cap" in cli.train("starter", RUN, status=2).err and not RUN.exists()


def test_a_sweep_does_not_go_on_with_changed_defaults(cli):
    with_task(cli, "= 2000", "= 200")
    cli.sweep("starter", "sweep", "seed=range(9)", "sweep.trials=1", "train.epochs=1")
    task = cli.project / "tasks" / "starter.py"
    task.write_text(task.read_text().replace("= 200", "= 3000"))
    done = cli.run("sweep.py", "--resume", "sweep", "sweep.trials=2", status=2)
    assert "data.samples: 200 -> 3000" in done.err
