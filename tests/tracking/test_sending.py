"""The real clients: W&B offline and against a stand-in, and MLflow on SQLite and on its server."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import trackers
from engine.errors import InputError
from engine.tracking.follower import QUIET_CLIENTS, Follower
from engine.tracking.sending import require_clients
from harness import (
    alive,
    assert_same_run,
    contents,
    on_two_ranks,
    open_gates,
    record,
    reserved_port,
    results,
    until,
)
from trackers import curves_in, curves_of, in_mlflow, in_wandb

RUN, SWEEP = Path("run"), Path("sweep")
BOTH = "tracking.send_to=[wandb, mlflow]"
HANG = {"TOY_HANG_IN": "training pass 25"}  # step 12 is logged then, and last.pt has step 10


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(monkeypatch, tmp_path):
    """Any request for another host goes to a proxy, which notes and refuses it."""
    for name in [each for each in os.environ if each.startswith(("WANDB", "MLFLOW", "DATABRICKS"))]:
        monkeypatch.delenv(name)
    asked = []
    with trackers.serving(lambda path, _: asked.append(path)) as proxy:
        variables = {"WANDB_MODE": "offline", "WANDB_BASE_URL": proxy, "HOME": str(tmp_path)}
        variables["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = proxy
        for name, value in {"http_proxy": proxy, "https_proxy": proxy}.items():
            variables |= {name: value, name.upper(): value}
        for name, value in (variables | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        yield
    assert not asked


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


def start_toy(cli, *keys, **environment):
    return cli.start("train.py", "-c", cli.config("toy"), "--run-dir", RUN, *keys, **environment)


def kill(command):
    """Kill only the command itself, and see that all of its processes follow."""
    family = command.descendants()
    os.kill(command.pid, signal.SIGKILL)
    command.wait(-9)
    until(lambda: not any(map(alive, family)))


def labels_of(sweep):
    return json.loads((sweep / "sweep.json").read_text())["tracking"]


def assert_is_a_copy(tracked, run):
    assert tracked.curves == curves_in(run)
    assert (tracked.final, tracked.status) == (record(run)["metrics"], record(run)["status"])


def test_a_killed_run_goes_on_as_the_same_run_with_each_step_once(cli, reference):
    first = start_toy(cli, BOTH, "tracking.tags=[007]", unattended=True, **HANG)
    until(lambda: "hanging" in first.out and first.err.count("Sending to") == 2)
    until(lambda: [run.curves for run in in_mlflow()] == [curves_in(RUN)])
    assert curves_in(RUN)["train/recent_loss"][-1][0] == 12
    assert in_mlflow()[0].raw.info.status == "RUNNING"
    kill(first)

    done = cli.run("train.py", "--resume", RUN, "tracking.name=1.10", "loader.num_workers=1")
    assert "Continuing after step 10" in done.err and "Warning" not in done.err
    assert done.result == {"run": str(RUN.absolute()), "metrics": record(reference)["metrics"]}
    assert_same_run(RUN, reference)
    (wandb,), (mlflow,) = in_wandb(), in_mlflow()
    for tracked in (wandb, mlflow):
        assert (tracked.name, tracked.tags) == ("1.10", ["007"])
        assert_is_a_copy(tracked, RUN)
    assert wandb.config["optim"]["lr"] == 0.02 and mlflow.config["optim.lr"] == "0.02"
    assert mlflow.raw.data.tags["resumed.loader.num_workers"] == "1"
    assert mlflow.raw.info.status == "FINISHED"
    kinds = {each.WhichOneof("record_type") for each in wandb.raw}
    assert not kinds & {"output", "output_raw", "stats", "artifact"}
    assert not list(Path("wandb").glob("offline-run-*/files/*"))


def test_a_run_of_the_release_is_sent_later_then_moved_and_renamed_without_a_duplicate(
    cli, released
):
    shutil.copytree(released / "runs" / "starter-finished", RUN)
    before = record(RUN)
    cli.run("train.py", "--resume", RUN, BOTH, "tracking.tags=[draft, a@b]")
    moved = RUN.rename("moved")
    cli.run("train.py", "--resume", moved, "tracking.name=final", "tracking.tags=[paper, a@b]")
    (wandb,), (mlflow,) = in_wandb(), in_mlflow()
    for tracked in (wandb, mlflow):
        assert (tracked.name, tracked.tags) == ("final", ["a@b", "paper"])
        assert_is_a_copy(tracked, moved)
    assert record(moved) == before


def test_a_halving_search_is_grouped_and_reaches_a_server_that_was_down(cli, port):
    uri = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    keys = ["optim.lr=0.0001,0.02,0.001", "sweep={pruner: asha, parallel: 1}"]
    keys += ["tracking.name=1e5", "tracking.tags=[007,b]"]
    keys += ["train.checkpoint_every_steps=7"]  # so only the promoted trial saves three times
    done = cli.start_sweep("toy", SWEEP, *keys, BOTH, HOLD_AT_SAVE=3, **uri).until_held()
    until(lambda: "Cannot send" in done.err and len(list(Path("wandb").glob("offline-run-*"))) == 3)
    open_gates("held")
    done.wait()
    assert [row["status"] for row in results(SWEEP)] == ["pruned", "completed", "pruned"]
    assert labels_of(SWEEP) == {"name": "1e5", "tags": ["007", "b"]}
    assert done.err.count("Cannot send") == 1 and "has reached wandb" not in done.err
    advice = done.err.partition("has reached mlflow. ")[2].partition(": python ")[2].split()
    trials = contents(SWEEP / "trials")

    with trackers.mlflow_server("server.db", port):
        assert "Sending to wandb" not in cli.run(*advice, **uri).err
        cli.run("sweep.py", "--resume", SWEEP, "tracking.name=lr", **uri)
    assert labels_of(SWEEP) == {"name": "lr", "tags": ["007", "b"]}
    parent, *nested = in_mlflow("server.db")
    assert parent.name == "lr" and {run.group for run in nested} == {"lr"}
    assert len({run.group for run in in_wandb()}) == 1 and in_wandb()[0].group.startswith("lr-")
    for runs in (nested, in_wandb()):
        assert [run.name for run in runs] == ["lr/0", "lr/1", "lr/2"]
        for number, tracked in enumerate(runs):
            assert tracked.tags == ["007", "b"]
            assert_is_a_copy(tracked, SWEEP / "trials" / str(number))
    assert contents(SWEEP / "trials") == trials


def test_online_wandb_gets_only_the_rows_that_it_lacks(cli):
    server = trackers.WandbServer()
    with trackers.serving(server) as url:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}
        online["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = 1
        first = start_toy(
            cli, "tracking={send_to: [wandb], tags: [a]}", unattended=True, **HANG, **online
        )
        until(lambda: "hanging" in first.out and curves_of(server.rows) == curves_in(RUN))
        kill(first)
        id = server.run["name"]
        cli.run("train.py", "--resume", RUN, "tracking={name: later, tags: [b]}", **online)
    assert curves_of(server.rows) == curves_in(RUN)
    assert [server.run[key] for key in ("name", "displayName", "tags")] == [id, "later", ["b"]]
    assert server.summary["final/test/loss"] == record(RUN)["metrics"]["test/loss"]


def test_a_run_that_was_deleted_in_wandb_is_sent_anew_and_then_continued(cli):
    with trackers.serving(server := trackers.WandbServer()) as url:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}
        keys = ["tracking.send_to=[wandb]", "schedule.name=constant"]
        cli.train("toy", RUN, *keys, "train.epochs=1", **online)
        server.delete_run()
        cli.run("train.py", "--resume", RUN, "train.epochs=2", WANDB_INIT_TIMEOUT=4, **online)
        assert curves_of(server.rows) == curves_in(RUN)
        server.deleted.clear()  # W&B frees the id after a week.
        cli.run("train.py", "--resume", RUN, "train.epochs=3", **online)
    assert server.run["name"] == f"{record(RUN)['id']}_v2"
    assert curves_of(server.rows) == curves_in(RUN)


@pytest.fixture
def to_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    module = importlib.import_module("engine.tracking.to_mlflow")
    yield module
    module._client.cache_clear()
    module._experiment.cache_clear()


def test_a_deleted_mlflow_experiment_stays_deleted_and_the_run_goes_beside_it(
    to_mlflow, reference, monkeypatch, tmp_path
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "old")
    client = to_mlflow._client()
    client.delete_experiment(client.create_experiment("old"))
    for _ in range(2):  # The second finds what the first has made.
        to_mlflow._experiment.cache_clear()
        assert Follower("mlflow", reference).send_all(is_last=True)
    (run,) = in_mlflow(tmp_path / "mlflow.db", "old-2")
    assert run.curves == curves_in(reference)
    assert [each.name for each in client.search_experiments(filter_string="name LIKE 'old%'")] == [
        "old-2"
    ]


@pytest.mark.parametrize(
    ("name", "path"), [("cats", "/Users/me@example.com/cats"), ("/Shared/cats", "/Shared/cats")]
)
def test_an_experiment_on_databricks_is_a_path(to_mlflow, monkeypatch, name, path):
    made = []

    def workspace(address, body):
        if address.endswith("/scim/v2/Me"):
            return {"userName": "me@example.com"}
        if address.endswith("/experiments/create"):
            made.append(json.loads(body)["name"])
            return {"experiment_id": "7"}
        return 404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "There is none."}

    with trackers.serving(workspace) as url:
        monkeypatch.setenv("DATABRICKS_HOST", url)
        monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
        assert to_mlflow._experiment() == "7" and made == [path]


def test_an_offline_run_that_is_synced_and_extended_and_synced_has_each_step_once(cli):
    with trackers.serving(server := trackers.WandbServer()) as url:
        online = QUIET_CLIENTS | {"WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}
        for epochs in (1, 2):
            keys = [f"train.epochs={epochs}", "schedule.name=constant"]
            cli.train("toy", RUN, "tracking.send_to=[wandb]", *keys)
            sync = [sys.executable, "-m", "wandb", "sync", *Path("wandb").glob("offline-run-*")]
            subprocess.run(sync, env=os.environ | online | {"WANDB_MODE": "online"}, check=True)
            assert curves_of(server.rows) == curves_in(RUN)


def test_trackers_that_hang_are_given_up_and_leave_no_process(cli, reference):
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    sending = cli.project / "engine" / "tracking" / "sending.py"
    sending.write_text(sending.read_text().replace("WAIT_SECONDS = 30.0", "WAIT_SECONDS = 1"))
    Path("project/tasks/held.py").write_text(HELD)
    asked, never = set(), threading.Event()

    def hang(path, _):
        asked.add("mlflow" in path)
        never.wait()

    with trackers.serving(hang) as url:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}
        run = start_toy(cli, BOTH, "task=held", unattended=True, MLFLOW_TRACKING_URI=url, **online)
        until(lambda: len(asked) == 2)
        family = run.descendants()
        assert "wandb-core" in {each.name() for each in family}
        Path("go").touch()
        run.wait()
        never.set()
    until(lambda: not any(map(alive, family)))
    assert run.err.count(f"its folder: python train.py --resume {RUN.absolute()}") == 2
    assert_same_run(RUN, reference)


HELD = """
import os, time
from tasks.toy import Toy
class Held(Toy):
    def finish(self, run, metrics):
        while not os.path.exists("go"):
            time.sleep(0.05)
        return {}
"""


def test_only_the_first_of_two_ranks_sends(cli):
    keys = ["hardware.devices=2", "train.epochs=1", "tracking.send_to=[wandb]"]
    ranks = []
    on_two_ranks(lambda **rank: ranks.append(start_toy(cli, *keys, **rank)) or ranks[-1])
    assert ["Sending to wandb" in rank.err for rank in ranks] == [True, False]
    (tracked,) = in_wandb()
    assert_is_a_copy(tracked, RUN)


def test_a_program_that_fails_is_sent_with_its_curves_and_status(cli, monkeypatch):
    for name in ("PYTEST_CURRENT_TEST", "CI"):  # under which MLflow would report no usage anyway
        monkeypatch.delenv(name, raising=False)
    Path("main.py").write_text("print('loss 2\\nloss nan\\nrecall 0.5'); raise SystemExit(3)")
    metrics = "{val/loss: 'loss (\\S+)', val/recall@5: 'recall (\\S+)'}"
    Path("c.yaml").write_text(
        f"task: script\nscript: {{command: python main.py, metrics: {metrics}}}\n"
        "tracking: {send_to: [mlflow]}\nargs: {hf_token: hf_0123456789}"
    )
    cli.run("train.py", "-c", "c.yaml", status=1, MLFLOW_EXPERIMENT_NAME="mine")
    (tracked,) = in_mlflow(experiment="mine")
    assert str(tracked.curves["val/loss"]) == "[(1, 2.0), (2, nan)]"
    assert tracked.curves["val/recall_5"] == [(1, 0.5)] and tracked.raw.info.status == "FAILED"
    assert tracked.raw.data.params["args.hf_token"] == "***"
    assert b"hf_0123456789" not in Path("mlflow.db").read_bytes()


def test_a_false_start_sends_nothing(cli):
    cli.train("toy", RUN, BOTH, "train.init_from=missing.pt", status=2)
    assert not os.listdir()


def test_a_missing_client_is_named_though_a_folder_has_its_name(monkeypatch):
    Path("wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [os.getcwd()])
    with pytest.raises(InputError, match="wandb, which is not installed. Run pip install wandb"):
        require_clients(["wandb"])
