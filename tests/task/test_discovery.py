from pathlib import Path

from harness import (
    assert_refused_before_training,
    edit_starter,
)

RUN = Path("run")


def test_a_tasks_metric_of_unknown_direction_asks_for_select_mode(own):
    train = own("""
        class OwnConfig(Config):
            select: Select = Select(metric="val/neg_mean_squared_error")

        class Own(Task):
            config: OwnConfig
            def fit(self, run): return {"val/neg_mean_squared_error": -1}
    """)
    assert_refused_before_training(train(status=2), "set select.mode to min or max")
    assert "Warning" not in train("select.mode=max").err


def test_declarations_that_need_torch_are_left_to_the_real_class(cli):
    common = (
        "class Common(Config):\n    pass\n\n\nclass StarterConfig(Common):\n    x: float = torch.pi"
    )
    edit_starter(cli, "class StarterConfig(Config):", common)
    assert "x: 2.0" in cli.train("starter", RUN, "x=2", "--dry-run").out


def test_a_task_can_give_the_direction_of_its_own_metric(cli):
    edit_starter(cli, 'Select(metric="val/accuracy")', 'Select(metric="val/score", mode="max")')
    assert "mode: max" in cli.train("starter", RUN, "select.metric=val/score", "--dry-run").out


def test_a_forgotten_config_annotation_is_named(cli):
    edit_starter(cli, "    config: StarterConfig\n", "")
    assert "`config: StarterConfig`" in cli.train("starter", RUN, status=2).err


def test_a_default_that_would_not_load_back_is_refused_before_training(cli):
    edit_starter(
        cli, "samples: PositiveInt = 2000", 'samples: int = 99\n    cap: float = float("inf")'
    )
    assert "data.cap" in cli.train("starter", RUN, status=2).err and not RUN.exists()
