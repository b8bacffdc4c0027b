"""tracking.name and tracking.tags, which need no tracker."""

import shutil
from pathlib import Path

import pytest
import yaml

from harness import assert_same_run, config_of, contents, record

RUN = Path("run")


def saved(run=RUN):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize("task", ["starter", "tabular"])
def test_a_name_or_tag_that_looks_like_a_number_stays_as_typed(task):
    tracking = config_of(task, "tracking.name=007", "tracking.tags=[1e5, 1.10, no]").tracking
    assert (tracking.name, tracking.tags) == ("007", ("1e5", "1.10", "no"))


def test_a_resume_with_another_name_is_exact_and_changes_nothing(cli, reference):
    cli.train("toy", RUN, "tracking.name=a", TOY_SIGNAL="SIGTERM in training pass 12", status=143)
    cli.run("train.py", "--resume", RUN, "tracking.name=1.10")
    assert_same_run(RUN, reference)
    assert record(RUN)["exact"] and record(RUN)["resumes"][0]["changes"] == {}
    assert saved()["tracking"]["name"] == "1.10"


def test_renaming_a_run_of_the_release_changes_only_that_section(cli, released):
    shutil.copytree(released / "runs" / "starter-finished", RUN)
    before, config = contents(RUN), saved()
    cli.run("train.py", "--resume", RUN, "tracking.name=007")
    assert saved() == config | {"tracking": {"name": "007", "tags": [], "send_to": []}}
    changed = {path.name for path, raw in contents(RUN).items() if raw != before.get(path)}
    assert changed - {".run.lock"} == {"config.yaml", ".config.yaml"}


def test_the_first_command_again_keeps_a_later_name(cli, reference):
    shutil.copytree(reference, RUN)
    cli.run("train.py", "--resume", RUN, "tracking.name=best", "tracking.tags=[a]")
    cli.train("toy", RUN, "tracking.tags=[b]")
    assert saved()["tracking"] == {"name": "best", "tags": ["b"], "send_to": []}


def test_a_list_without_its_brackets_is_explained(cli):
    done = cli.sweep("probe", "sweep", "tracking.tags=a,b", status=2)
    assert "tracking.tags cannot be swept. A list is written [a,b]." in done.err
    done = cli.train("probe", RUN, "tracking.send_to=mlflow", status=2)
    assert "tracking.send_to: must be a list, as in [mlflow]." in done.err


def test_a_task_keeps_an_attribute_called_tracking(own):
    train = own("""
        class Own(Task):
            tracking: float = 0.25
            def fit(self, run): return {"val/loss": self.tracking}
    """)
    assert train("tracking.name=a").result["metrics"] == {"val/loss": 0.25}
    assert "Did you mean tracking.name?" in train("tracking.nam=a", status=2).err
