import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch

from harness import alive, assert_same_run, history, like, record, until, weights

ODD = "task=odd"  # tests/fixture_tasks/odd.py
RUN = Path("run")
TWO = "hardware.devices=2"
PLAIN = "model={batch_norm: false, dropout: 0}"


@pytest.fixture(scope="module")
def two_ranks(project, warm, tmp_path_factory):
    from conftest import Cli

    folder = tmp_path_factory.mktemp("ranks")
    Cli(project, warm, folder).train("toy", folder / "run", TWO)
    return folder / "run"


def start(cli, **options):
    return cli.start(
        "train.py", "-c", cli.config("toy"), "--run-dir", RUN, TWO, unattended=True, **options
    )


@pytest.mark.parametrize(
    ("samples", "devices"), [(69, 2), (67, 3)], ids=["3+2", "a rank without samples"]
)
def test_ranks_match_one_process_with_l2_and_an_uneven_last_batch(cli, samples, devices):
    same = [PLAIN, f"data.train={samples}", "optim.l2=0.01", "train.clip_norm=0.5"]
    cli.train("toy", "one", *same)
    done = cli.train("toy", RUN, *same, f"hardware.devices={devices}")
    torch.testing.assert_close(weights(RUN), weights(Path("one")))
    for ours, theirs in zip(history(RUN), history(Path("one")), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert done.err.count("epoch 4/4") == 1 and done.result["metrics"]["test/count"] == 257


def test_a_checkpoint_scores_the_same_with_any_ranks_and_batch_size(cli, two_ranks):
    expected = {k: v for k, v in record(two_ranks)["metrics"].items() if k.startswith("test/")}
    assert cli.run("evaluate.py", two_ranks, "loader.batch_size=1").result == pytest.approx(
        expected, rel=1e-5
    )
    assert cli.run("evaluate.py", two_ranks, TWO, "loader.batch_size=256").result == pytest.approx(
        expected, rel=1e-5
    )


def test_no_rank_outlives_a_kill_and_the_resume_is_bit_identical(cli, two_ranks):
    process = start(cli, TOY_HANG_IN="training pass 16", TOY_FAULTY_RANK=1)
    until(lambda: "hanging" in process.out)
    family = process.descendants()
    assert record(RUN)["pid"] in [member.pid for member in family]
    sockets = [
        c for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert sockets and {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}
    os.kill(process.pid, signal.SIGKILL)
    until(lambda: not any(map(alive, family)), 10)
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, two_ranks)
    assert record(RUN)["exact"] is True


def test_a_signal_to_one_rank_or_the_launcher_stops_all_and_resumes_exactly(cli, two_ranks):
    cli.train(
        "toy", RUN, TWO, TOY_SIGNAL="SIGUSR1 in evaluation pass 3", TOY_FAULTY_RANK=1, status=138
    )
    assert (record(RUN)["status"], torch.load(RUN / "last.pt")["step"]) == ("interrupted", 5)
    process = start(cli, TOY_SECONDS_PER_PASS=0.1)
    until(lambda: len(history(RUN)) > 3)
    os.killpg(process.pid, signal.SIGTERM)
    assert "train.py --resume" in process.wait(143, seconds=30).err
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, two_ranks)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ({"TOY_SIGNAL": "SIGKILL in training pass 14"}, "failed", "Rank 1 was killed by SIGKILL"),
        ({"TOY_RAISE_IN": "training pass 14"}, "failed", "a bug in the task"),
        ({"TOY_NAN_IN": "training pass 14"}, "failed", "The loss is nan"),
        ({"TOY_OOM_IN": "training pass 14"}, "oom", "Out of memory"),
    ],
    ids=["death", "bug", "nan", "oom"],
)
def test_one_ranks_fault_ends_them_all_with_its_cause(cli, fault, status, cause):
    process = start(cli, TOY_FAULTY_RANK=1, **fault)
    until((RUN / "run.json").exists)
    family = process.descendants() if process.poll() is None else []
    assert cause in process.wait(1, seconds=30).err
    assert record(RUN)["status"] == status and cause in record(RUN)["error"]
    assert cause in (RUN / "train.log").read_text()
    assert not any(map(alive, family)) and torch.load(RUN / "last.pt")["step"] == 5


def test_ranks_halve_their_micro_batch_together_and_stop_early_together(cli):
    same = [PLAIN, "select.mode=max", "train.patience=1", "data.train=65"]  # the last batch has 9
    cli.train("toy", "one", *same)
    done = cli.train("toy", RUN, *same, TWO, TOY_SAMPLES_THAT_FIT=2, TOY_FAULTY_RANK=1)
    assert record(RUN)["resolved"]["micro_batch"] == 2 and "Stopped early" in done.err
    torch.testing.assert_close(weights(RUN), weights(Path("one")))


def test_a_checkpoint_of_any_strategy_continues_in_any_other(cli, two_ranks):
    cli.train("toy", RUN, TWO, "schedule.name=constant")
    for epochs, hardware in [
        (5, "devices: 2, strategy: dp"),
        (6, "devices: 1, strategy: single"),
        (7, "devices: 2, strategy: ddp"),
    ]:
        done = cli.run(
            "train.py", "--resume", RUN, f"train.epochs={epochs}", f"hardware={{{hardware}}}"
        )
        assert "not exact" in done.err and weights(RUN).keys() == weights(two_ranks).keys()
        assert hardware.endswith(record(RUN)["resolved"]["strategy"])
    assert record(RUN)["exact"] is False


@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_gives_the_weights_of_local_ranks(cli, two_ranks, nodes):
    # torchrun's own store would listen on every interface, so it is handed one on loopback.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        master_listen_fd=listener.detach(),
        wait_for_workers=False,
    )
    torchrun = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    torchrun += [
        f"--nnodes={nodes}",
        f"--nproc-per-node={2 // nodes}",
        "--rdzv-id=test",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{store.port}",
        "--rdzv-conf=is_host=0",
    ]
    started = [
        cli.start("train.py", "-c", cli.config("toy"), launcher=torchrun, GLOO_SOCKET_IFNAME="lo")
        for _ in range(nodes)
    ]
    (done,) = [node for node in started if node.wait().out]  # only the first rank speaks
    (run,) = Path("runs").absolute().iterdir()
    assert done.result["run"] == str(run)
    assert_same_run(run, two_ranks)


def test_the_other_ranks_wait_for_a_slow_save(cli):
    options = {
        "ODD_BEHAVIOUR": "slow_save",
        "TOY_SIGNAL": "SIGTERM in training pass 6",
        "TOY_FAULTY_RANK": 1,
        "status": 143,
    }
    assert "--resume" in cli.train("toy", RUN, ODD, "hardware.devices=2", **options).err
    assert torch.load(RUN / "last.pt")["step"] == 3


def test_a_forward_that_reaches_through_the_wrapper_is_told_why_it_cannot(own):
    hook = "def forward(self, model, inputs): return model(inputs) / model.scale"
    built = "def build_model(self): m = super().build_model(); m.scale = 2; return m\n"
    done = own(like("Plain", built + hook))(TWO, status=2)
    assert "wrapper, which has no `scale`" in done.err and "Traceback" not in done.err


def test_a_model_with_a_sparse_and_a_transposed_buffer_matches_one_process(own, cli):
    buffers = """
        def build_model(self):
            tensors = {"graph": torch.eye(6).to_sparse(), "mixing": torch.randn(6, 6).T}
            return zoo.mlp(zoo.Layer(lambda m, x: (m.graph @ x.T).T @ m.mixing, **tensors))
    """
    own(like("Plain", buffers))(TWO)
    cli.train("own", "one")
    torch.testing.assert_close(weights(RUN), weights(Path("one")))
