"""A sweep's trials share their code and their data, whatever happens to either meanwhile."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image

from engine import Config, Section
from engine.runner.shared_data import of_files
from engine.training.data.fingerprint import differing
from harness import alive, commit, contents, like, open_gates, record, results, until

SWEEP = Path("sweep")
ONE_BY_ONE = "sweep.parallel=1"


def column(name):
    return [row.get(name) for row in results(SWEEP)]


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_edits_and_a_switch_of_branch_reach_no_trial(cli, gated, start):
    first = commit(cli.project)
    keys = ["gate=0,1", ONE_BY_ONE, f"sweep.start={start}"]
    sweep = cli.start_sweep("gated", SWEEP, *keys, fresh=start == "fresh")
    until(Path("waiting-0").exists)
    gated("helper.py", "1", "2")
    gated("engine/runner/train.py", "log = ", "raise SystemExit; log =")
    (cli.project / "tasks/gated.py").unlink()
    commit(cli.project)
    open_gates(0, 1)
    sweep.wait()
    assert column("val/loss") == ["111.0"] * 2 and column("code") == [None] * 2
    assert record(SWEEP / "trials/1")["git"] == {"commit": first, "dirty": False}
    assert list(SWEEP.rglob("gated.py")) == [SWEEP / "code/tasks/gated.py"]


@pytest.mark.parametrize(("name", "status"), [("part.yaml", 0), ("read_by_the_task.yaml", 2)])
def test_only_an_edit_to_a_config_that_the_task_may_read_stops_a_sweep(cli, gated, name, status):
    (cli.project / "configs/part.yaml").write_text("data: {path: null}")
    (cli.project / "configs/read_by_the_task.yaml").write_text("data: {words: null}")
    part = ["-c", cli.project / "configs/part.yaml"]
    sweep = cli.start_sweep("gated", SWEEP, *part, "gate=0,1", ONE_BY_ONE)
    until(Path("waiting-0").exists)
    gated(f"configs/{name}", "null", "other")
    open_gates(0, 1)
    assert (name in sweep.wait(status).err) == bool(status)


def test_a_resume_keeps_the_saved_code_until_told_otherwise(cli, gated):
    first = commit(cli.project)
    open_gates(0, 1, 2)
    cli.sweep("gated", SWEEP, "gate=0,1,2", "sweep.trials=1")
    gated("tasks/gated.py", "ONES = 1", "ONES = 2")
    second = commit(cli.project)
    done = cli.run("sweep.py", "--resume", SWEEP, "sweep.trials=2")
    assert "Today's code differs in tasks/gated.py" in done.err and column("code") == [None] * 2
    done = cli.run("sweep.py", "--resume", SWEEP, "sweep.trials=3", "--new-code")
    assert column("val/loss") == ["111.0", "111.0", "112.0"]
    assert column("code") == ["code", "code", "code-2"] and "[code-2]" in done.err
    assert "code-2" in (SWEEP / "report.html").read_text()
    commits = [record(SWEEP / f"trials/{n}")["git"]["commit"] for n in range(3)]
    assert commits == [first, first, second]


def test_a_resume_needs_no_task_of_today_and_takes_todays_engine(cli, gated):
    open_gates(0, 1)
    cli.sweep("gated", SWEEP, "gate=0,1", "sweep.trials=1")
    (cli.project / "tasks/gated.py").unlink()
    gated("engine/errors.py", "import sys", "import sys  # updated")
    done = cli.run("sweep.py", "--resume", SWEEP, "sweep.trials=2")
    assert "The engine has changed in engine/errors.py" in done.err
    assert column("val/loss") == ["111.0"] * 2 and column("code") == ["code", "code-2"]
    (resume,) = json.loads((SWEEP / "sweep.json").read_text())["resumes"]
    assert (resume["changed_files"], resume["trials_begun"]) == (["engine/errors.py"], 1)


def test_trials_with_other_batch_sizes_are_validated_on_the_same_batches(cli, own):
    own(like("Contrastive"))
    cli.sweep("own", SWEEP, "loader.batch_size=4,16", "optim.lr=1e-20")
    first, second = column("val/loss")
    assert first == second


def test_a_renamed_sweep_stops_and_goes_on_at_its_new_place(cli, gated):
    sweep = cli.start_sweep("gated", "first", "gate=0,1", ONE_BY_ONE)
    until(Path("waiting-0").exists)
    family = sweep.descendants()
    Path("first").rename(SWEEP)
    open_gates(0, 1)
    assert "has been moved" in sweep.wait(1).err and "Traceback" not in sweep.err
    assert not Path("first").exists() and not any(map(alive, family))
    cli.run("sweep.py", "--resume", SWEEP)
    assert column("status") == ["completed"] * 2


def test_a_suspended_sweep_leaves_another_in_its_place_alone(cli, gated):
    sweep = cli.start_sweep("gated", SWEEP, "gate=0,1", ONE_BY_ONE)
    until(Path("waiting-0").exists)
    os.kill(sweep.pid, signal.SIGSTOP)
    shutil.rmtree(SWEEP)
    open_gates(2, 3)
    cli.sweep("gated", SWEEP, "gate=2,3")
    before = contents(SWEEP)
    open_gates(0, 1)
    os.kill(sweep.pid, signal.SIGCONT)
    sweep.wait(1)
    assert contents(SWEEP) == before


def add_images(numbers):
    for number in numbers:
        (folder := Path("images", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(folder / f"{number}.png")


def test_added_images_stop_a_sweep_until_they_are_gone(cli):
    add_images(range(80))
    keys = ["data={name: folder, path: images, size: 8}", "train.epochs=1", ONE_BY_ONE]
    keys += ["seed=0,1,2", "loader.num_workers=0"]
    sweep = cli.start_sweep("image", SWEEP, *keys, HOLD_AT_SAVE=1).until_held()
    add_images(range(80, 160))
    open_gates("held")
    assert "The sweep's data has changed. It differs in" in sweep.wait(2).err
    assert column("status") == ["completed", "interrupted"] and (SWEEP / "report.html").exists()
    assert "other data" in cli.run("sweep.py", "--resume", SWEEP, status=2).err
    shutil.rmtree("images")
    add_images(range(80))
    cli.run("sweep.py", "--resume", SWEEP)
    assert column("status") == ["completed"] * 3


def test_swept_data_is_no_change_but_an_edit_of_a_later_file_is(cli):
    for name, seeds in {"a": "0 1 2", "b": "3 4 5"}.items():
        Path(name).write_text(seeds)
    keys = ["data.path=a,b", "optim.lr=0.1,0.2", ONE_BY_ONE]
    cli.sweep("toy", SWEEP, *keys, "sweep.trials=3")
    Path("b").write_text("6 4 5")
    done = cli.sweep("toy", SWEEP, *keys, "sweep.trials=4", status=2)
    assert "It differs in train targets" in done.err
    assert column("status") == ["completed"] * 3 + ["interrupted"]


def test_a_general_tasks_files_are_watched_but_not_its_cache(cli, gated):
    Path("rows").mkdir()
    Path("rows/a.csv").write_text("1,2")
    open_gates(0, 2, 3)
    keys = ["gate=0,2,1,3", "data.path=rows", ONE_BY_ONE, "sweep.seeds=[0,1]"]
    cli.sweep("gated", SWEEP, *keys, "sweep.trials=1")
    sweep = cli.start_sweep("gated", SWEEP, *keys, "sweep.trials=4")
    until(Path("waiting-1").exists)
    Path("rows/a.csv").write_text("1,3")
    open_gates(1)
    assert "It differs in the *.csv files" in sweep.wait(2).err
    assert column("status") == ["completed"] * 5 + ["interrupted"]


def test_a_billion_trials_start(cli):
    keys = ["probe.x=interval(0,1)", "sweep.sampler=random", "sweep.trials=1000000000"]
    assert cli.sweep("probe", SWEEP, *keys, "--dry-run").out.endswith("and 999,990,000 more\n")
    sweep = cli.start_sweep("probe", SWEEP, *keys)
    until(lambda: "[3/1000000000 done" in sweep.err)
    os.kill(sweep.pid, signal.SIGTERM)
    sweep.wait(143)


def test_a_winner_that_is_finished_with_other_code_says_so(cli, gated):
    with (cli.project / "tasks/gated.py").open("a") as file:
        file.write("\n    def finish(self, run, metrics):\n        return {'test/ones': ONES}\n")
    open_gates(0, 1)
    cli.sweep("gated", SWEEP, "gate=0,1")
    gated("tasks/gated.py", "ONES = 1", "ONES = 2")
    assert "changed in tasks/gated.py" in cli.run("train.py", "--resume", SWEEP / "trials/1").err
    cli.run("sweep.py", "--resume", SWEEP)
    assert column("code") == ["code", "code + trials/1/code"]
    assert column("test/ones") == ["1.0", "2.0"] and not record(SWEEP / "trials/1")["exact"]


def test_files_are_found_under_another_key_and_behind_links():
    class Data(Section):
        root: Path

    class Own(Config):
        data: Data

    add_images(range(4))
    Path("root").mkdir()
    Path("root/linked").symlink_to(Path("images").absolute())
    before = of_files(config := Own(task="own", data=Data(root=Path("root"))))
    Path("root/features.npy").touch()
    assert not differing(of_files(config), before)
    Path("images/0/more.jpg").touch()
    assert differing(of_files(config), before) == ["the images"]
