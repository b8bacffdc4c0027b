"""Sweeps and runs of outside programs, as real processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest

from harness import alive, history, open_gates, record, results, until

SWEEP = Path("sweep")


@pytest.fixture
def program(cli):
    """Write the files of a program, and return a function that starts a sweep of it."""

    def write(config, **files):
        for name, text in files.items():
            (path := Path("app", name.replace("_", ".").replace("..", "/"))).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_text(textwrap.dedent(text))
        Path("c.yaml").write_text(
            f"task: script\nhardware: {{device: cpu}}\n{textwrap.dedent(config)}"
        )
        return partial(cli.start, "sweep.py", "-c", "c.yaml", "--sweep-dir", SWEEP)

    return write


def output(number, name):
    return SWEEP / "trials" / str(number) / "output" / name


def column(name):
    return [row[name] for row in results(SWEEP)]


LOSS = "metrics: {val/loss: 'loss: (\\S+)'}"
FACTS = """
    import atexit, json, logging, multiprocessing, os, pickle, signal, sys, threading, time
    from_the_start = "torchinfo" in sys.modules
    import torch, torchinfo
    import engine
    from tasks import thing

    class Own: pass
    def double(x): return 2 * x

    if __name__ == "__main__":
        folder, how = os.environ["TRIAL_DIR"], sys.argv[-1]
        facts = {"argv": sys.argv, "file": __file__, "spec": __spec__, "path": sys.path}
        facts |= {"cwd": os.getcwd(), "siblings": [engine.X, thing.X], "stdin": sys.stdin.read()}
        facts |= {"sigint": str(signal.getsignal(2)), "sigterm": str(signal.getsignal(15))}
        facts |= {"blocked": list(signal.pthread_sigmask(0, []))}
        facts |= {"threads": torch.get_num_threads()}
        facts |= {"logs": logging.getLogger("engine").propagate, "names": sorted(globals())}
        with multiprocessing.get_context("fork").Pool(1) as pool:
            facts |= {"pool": pool.map(double, [2]), "pickle": repr(pickle.dumps(Own()))}
        unclosed = open(f"{folder}/facts", "w")
        unclosed.write(json.dumps(facts))
        atexit.register(lambda: open(f"{folder}/atexit", "w").write(str(from_the_start)))
        threading.Timer(0.2, lambda: print("loss: 0.5")).start()
        if how == "raise":
            raise ValueError("boom")
        if how == "segfault":
            print("reading batch 7", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGSEGV)
        sys.exit({"ok": None, "three": 3, "text": "gave up"}[how])
"""


def test_a_warm_program_cannot_tell_itself_from_a_plain_one(program):
    files = {"main_py": FACTS, "engine_py": "X = 1", "tasks__thing_py": "X = 2"}
    sweep = program(f"script: {{command: python -u app/main.py, {LOSS}}}", **files)
    sweep("args.how=ok,three,text,raise,segfault", "hardware.threads=1", fresh=True).wait()
    Path("plain").mkdir()
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    plain = [sys.executable, "app/main.py", "--how", "ok"]
    subprocess.run(
        plain,
        env=os.environ | {"TRIAL_DIR": "plain"},
        input=b"",
        check=True,
        preexec_fn=as_in_a_terminal,
    )
    copy = str((SWEEP / "trials/0/working-copy").absolute())
    warm = json.loads(output(0, "facts").read_text().replace(copy, ""))
    expected = json.loads(Path("plain/facts").read_text())
    assert warm["path"][0] == expected["path"][0]
    assert warm | {"path": 0} == expected | {"path": 0}
    assert (output(0, "atexit").read_text(), Path("plain/atexit").read_text()) == ("True", "False")
    assert "\nloss: 0.5\nCompleted" in (SWEEP / "trials/0/train.log").read_text()
    assert column("val/loss")[0] == "0.5" and column("status")[1:] == ["failed"] * 4
    assert "exited with status 3" in column("error")[1] and "gave up" in column("error")[2]
    assert "ValueError: boom" in column("error")[3]
    assert column("error")[4] == "The program was killed by SIGSEGV. reading batch 7"


HYDRA = """
    import hydra
    kept = []

    @hydra.main(config_path="conf", config_name="config", version_base="1.3")
    def main(cfg):
        kept.append(b"x" * 100 * 2**20)
        print("loss:", cfg.model.base + cfg.model.depth * cfg.lr + cfg.seed)

    main()
"""


def test_a_leaking_hydra_program_is_swept_unchanged_with_flat_memory(program):
    files = {"train_py": HYDRA, "conf__config_yaml": "defaults: [model: a, _self_]\nlr: 1\nseed: 9"}
    files |= {f"conf__model__{k}_yaml": f"base: {v}\ndepth: 1" for k, v in [("a", 10), ("b", 20)]}
    config = f"script: {{command: python app/train.py, style: hydra, {LOSS}}}\n"
    sweep = program(config + "args: {seed: {seed}}", **files)
    space = ["args.model=a,b", "args.model.depth=2,3", "args.lr=0.5", "sweep.seeds=[0,1]"]
    done = sweep(*space, fresh=True).wait()
    assert list(map(float, column("val/loss"))) == [11, 12, 11.5, 12.5, 21, 22, 21.5, 22.5]
    assert done.result["best"]["point"] == {"args.model": "a", "args.model.depth": "2"}
    peaks = list(map(float, column("peak_memory_mb")))
    assert min(peaks) > 100 and max(peaks) - min(peaks) < 90
    assert len(list(SWEEP.glob("trials/*/work/outputs/*/*/train.log"))) == 8
    assert not Path("outputs").exists()
    assert (SWEEP / "code/outside-program/app/train.py").read_text() == textwrap.dedent(HYDRA)


def test_its_own_config_file_with_events_and_json_lines(program):
    main = """
        import json, sys, yaml
        from torch.utils.tensorboard import SummaryWriter
        cfg = yaml.safe_load(open(sys.argv[1].removeprefix("--cfg=")))
        with SummaryWriter(f"logs/{cfg['NN']['n_hid']}") as writer:
            for step, factor in enumerate([1, 3, 2]):
                writer.add_scalar("Accuracy/val", factor * cfg["NN"]["n_hid"], step)
                print(json.dumps({"test": -factor}), file=open(cfg["out"], "a"))
    """
    config = """
        script:
          command: python main.py --cfg=own.yaml
          cwd: app
          style: file
          score: best
          metrics:
            val/accuracy: {tensorboard: Accuracy/val, path: logs}
            test/accuracy: {json_key: test, path: "{trial_dir}/log.jsonl"}
            train/loss: 'Loss (.*)'
        args: {out: "{trial_dir}/log.jsonl"}
        select: {metric: val/accuracy}
    """
    sweep = program(config, main_py=main, own_yaml="NN: {n_hid: 0}\nout: log")
    done = sweep("args.NN.n_hid=1,2,4").wait()
    assert column("val/accuracy") == ["3.0", "6.0", "12.0"]
    assert done.result["best"]["metrics"] == {"val/accuracy": 12, "test/accuracy": -3}
    assert "warns: The program never reported train/loss" in done.err
    assert "never reported train/loss" in (SWEEP / "report.html").read_text()
    assert Path("app/own.yaml").read_text() == "NN: {n_hid: 0}\nout: log"


def test_any_other_command_is_pruned_as_it_runs_and_leaves_no_process(program):
    script = """
        sleep 100 &
        echo $! > "$TRIAL_DIR/helper"
        printf 'loss: %s\\n' "$2" >&2
        if [ "$2" = 9 ]; then wait; fi
    """
    sweep = program(f"script: {{command: [sh, app/run.sh], {LOSS}}}", run_sh=script)
    sweep("args.x=1,2,3,4,5,9,'$(touch hacked)'", "sweep={pruner: median, parallel: 1}").wait()
    assert column("status") == ["completed"] * 5 + ["pruned", "failed"]
    assert column("val/loss")[5] == "9.0" and "never reported val/loss" in column("error")[6]
    assert "loss: $(touch hacked)" in record(SWEEP / "trials/6")["error"]
    assert not Path("hacked").exists()
    assert not any(alive(int(output(n, "helper").read_text())) for n in range(7))


def test_trials_run_the_saved_program_side_by_side_until_an_edit_is_taken(cli, program):
    main = f"""
        import os, pathlib, sys, time
        os.environ["OMP_NUM_THREADS"] = "3"
        import helper, numpy
        pathlib.Path("best.bin").write_text(sys.argv[2])
        pathlib.Path("{Path.cwd()}/started-" + sys.argv[2]).touch()
        while not os.path.exists("{Path.cwd()}/open-1"): time.sleep(0.01)
        assert sys.argv[2] != "4" or helper.X > 100
        print("loss:", helper.X + int(open("best.bin").read()))
    """
    config = f"script: {{command: python app/main.py, {LOSS}}}"
    sweep = program(config, main_py=main, helper_py="X = 10")
    Path("best.bin").write_text("of an earlier run")
    running = sweep("args.a=1,2,3,4", "sweep.parallel=2", "hardware.threads=1")
    until(lambda: len(list(Path().glob("started-*"))) == 2)
    Path("app/helper.py").write_text("X = 200")
    open_gates(1)
    running.wait()
    assert Path("best.bin").read_text() == "of an earlier run"
    assert os.listdir(SWEEP / "trials/1/work") == ["best.bin"]
    assert "fresh interpreter, because it sets variables before it imports numpy" in (
        (SWEEP / "trials/0/train.log").read_text()
    )
    cli.run("sweep.py", "--resume", SWEEP, "--retry-failed")
    assert column("val/loss") == ["11.0", "12.0", "13.0", "204.0"]
    assert column("code") == ["code"] * 3 + ["code-2"]


def test_false_turns_off_a_flag_that_is_on_by_default(program):
    main = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--augment", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--amp", action="store_true")
        args = parser.parse_args()
        print("loss:", args.augment + 10 * args.amp)
    """
    sweep = program(f"script: {{command: python app/main.py, {LOSS}}}", main_py=main)
    space = ["args.augment=true,false", "args.amp=false"]
    assert "  python app/main.py --no-augment\n" in sweep(*space, "--dry-run").wait().out
    sweep(*space).wait()
    assert column("val/loss") == ["1.0", "0.0"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_single_run_leaves_no_child_and_no_daemon(cli, program, is_killed):
    main = f"""
        import subprocess, time
        children = [subprocess.Popen(["sleep", "99"], start_new_session=n) for n in (False, True)]
        print(*(child.pid for child in children), file=open("pids", "w"), flush=True)
        print("loss: 1")
        time.sleep({99 * is_killed})
    """
    program(f"script: {{command: python app/main.py, {LOSS}}}", main_py=main)
    run = cli.start("train.py", "-c", "c.yaml", unattended=True)
    until(lambda: "loss: 1" in run.err)
    if is_killed:
        os.kill(run.pid, signal.SIGKILL)
    until(lambda: not any(alive(int(pid)) for pid in Path("pids").read_text().split()))


def test_a_single_run_shows_the_output_and_passes_a_signal_on(cli, program):
    main = """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), open("saved", "w"), sys.exit(1)))
        print("loss: 2")
        while not os.path.exists("saved"): time.sleep(0.01)
        print("loss: 1")
    """
    program(f"script: {{command: python app/main.py, {LOSS}}}", main_py=main)
    run = cli.start("train.py", "-c", "c.yaml", "--run-dir", "run", "hardware.devices=2")
    until(lambda: "loss: 2\n" in run.err)
    os.kill(run.pid, signal.SIGTERM)
    run.wait(143)
    assert record(Path("run"))["status"] == "interrupted" and Path("saved").exists()
    assert cli.run("train.py", "--resume", "run").result["metrics"] == {"val/loss": 1}
    assert [row["val/loss"] for row in history(Path("run"))] == [2, 1]
    assert Path("run/train.log").read_text().count("loss: 2\n") == 2


def test_a_dry_run_prints_the_commands(cli, program):
    sweep = program(f"script: {{command: python app/main.py -v, {LOSS}}}", main_py="")
    assert sweep("args.name=a b,c", "args.out={trial_dir}", "--dry-run").wait().out.splitlines()[
        :2
    ] == [
        "trial 0: args.name=a b",
        f"  python app/main.py -v --out {output(0, '').absolute()} --name 'a b'",
    ]
    shown = cli.run("train.py", "-c", "c.yaml", "args.lr=1", "--dry-run").out
    assert shown.endswith("# python app/main.py -v --lr 1\n") and not SWEEP.exists()
    assert "seeds would not reach the program" in sweep("sweep.seeds=[1,2]").wait(2).err


def test_halving_spares_a_program_at_its_last_point_and_a_retry_is_named(program):
    main = """
        import os, sys, time
        for loss in {"a": [5, 1, 9], "b": [4, 3, 2]}[sys.argv[-1]]:
            print("loss:", loss)
            time.sleep(0.2)
            if sys.argv[-1] == "a" and not os.path.exists("crashed"):
                sys.exit(open("crashed", "w").close() or 1)
    """
    start = program(f"script: {{command: python app/main.py, {LOSS}}}", main_py=main)
    done = start("args.curve=a,b", "sweep={pruner: asha, parallel: 1, retries: 1}").wait(0)
    assert column("status") == ["completed"] * 2 and done.result["best"]["val/loss"] == 2
    assert "starts again" in (SWEEP / "trials/0/train.log").read_text()
    assert "starts again" not in (SWEEP / "trials/1/train.log").read_text()


AMP = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seed")
    print("loss:", %d + parser.parse_args().amp)
"""


def test_each_group_runs_its_own_program_with_its_own_switches(cli, program):
    config = f"script: {{command: python main.py, cwd: app/a, {LOSS}}}\nargs: {{amp: false}}"
    start = program(config, a__main_py=AMP % 10, b__main_py=AMP % 20)
    start("sweep.for_each=script.cwd", "script.cwd=app/a,app/b").wait()
    assert column("val/loss") == ["10.0", "20.0"]


@pytest.mark.parametrize(
    ("wider", "loss"), [("script.cwd={0}/a,{0}/b", 21), ("args.amp=null,false", 10)]
)
def test_a_wider_space_that_needs_more_of_the_program_needs_new_code(cli, program, wider, loss):
    config = f"script: {{command: python main.py, cwd: app/a, {LOSS}}}\n"
    config += "args: {amp: null, seed: '{seed}'}"
    program(config, a__main_py=AMP % 10, b__main_py=AMP % 20)("sweep.seeds=[0]").wait()
    resume = ["sweep.py", "--resume", SWEEP, wider.format(Path("app").absolute())]
    assert "--new-code" in cli.run(*resume, status=2).err
    cli.run(*resume, "--new-code")
    assert column("val/loss") == ["11.0", f"{loss}.0"]
