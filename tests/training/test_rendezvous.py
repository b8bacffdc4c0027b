from pathlib import Path

import psutil

from harness import record, until

SLOW_RANK = """
import time
class Own(zoo.Plain, SupervisedTask):
    config: Config
    def after_step(self, model):
        open(f"stepped-{os.environ['RANK']}", "w").write(str(os.getpid()))
        time.sleep(60 * int(os.environ["RANK"]))
"""
JOB = {"WORLD_SIZE": 2, "ENGINE_RANKS_FILE": "store", "GLOO_SOCKET_IFNAME": "lo"}


def test_a_jobs_ranks_meet_on_one_interface_and_give_up_at_the_timeout(cli, own):
    own(SLOW_RANK)
    arguments = ["-c", cli.config("own"), "--run-dir", "run", "hardware.rank_timeout_seconds=6"]
    first, _ = (cli.start("train.py", *arguments, RANK=n, LOCAL_RANK=n, **JOB) for n in range(2))
    until(Path("stepped-0").exists)
    host, port, _ = Path("store").read_text().split()
    sockets = psutil.Process(first.pid).net_connections()
    listening = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
    assert (host, int(port)) in listening and {ip for ip, _ in listening} == {"127.0.0.1"}
    assert "hardware.rank_timeout_seconds" in first.wait(1, seconds=40).err
    assert record(Path("run"))["status"] == "failed"


def test_a_rank_that_cannot_see_the_first_says_so(cli):
    hurried = "hardware.rank_timeout_seconds=0.2"
    done = cli.train("toy", "run", hurried, status=1, RANK=1, LOCAL_RANK=1, **JOB)
    assert "Every node must see that folder" in done.err


def test_another_nodes_loopback_address_is_refused_at_once(cli):
    Path("store").write_text("127.0.1.1 1 some-other-node")
    done = cli.train("toy", "run", status=1, RANK=1, LOCAL_RANK=1, **JOB)
    assert "only some-other-node itself can reach. Set GLOO_SOCKET_IFNAME" in done.err
