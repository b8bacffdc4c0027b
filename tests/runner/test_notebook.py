"""`engine.train`, from a script that stands for a notebook."""

import os
import signal
import textwrap
from pathlib import Path

from harness import assert_same_run, record, until


def notebook(cli, code):
    (cli.project / "notebook.py").write_text("import engine\n" + textwrap.dedent(code))
    return cli.start("notebook.py", fresh=True)


def test_it_trains_from_a_file_a_dict_or_a_config_and_sees_edits(cli, own, reference):
    code = f"""
        import os, signal, pathlib
        before = dict(os.environ), signal.getsignal(signal.SIGINT)
        toy, task = {str(cli.config("toy"))!r}, pathlib.Path(__file__).parent / "tasks/toy.py"
        first = engine.train(toy, run_dir="file")
        assert first.metrics["test/accuracy"] > 0.8 and not first.model.training
        task.write_text(task.read_text().replace("nn.ReLU()", "nn.Softplus()"))
        assert "Softplus" in str(engine.train(first.config, "train.epochs=1").model)
        assert engine.train({{"base": toy, "seed": 3}}, "train.epochs=1").config.seed == 3
        try:
            engine.train(toy, "model.hiden=3")
        except engine.InputError as error:
            print(error)
        assert before[1] == signal.getsignal(signal.SIGINT) and "ENGINE_RUN_DIR" not in os.environ
    """
    done = notebook(cli, code).wait()
    assert "Did you mean model.hidden?" in done.out and "epoch 4/4" in done.err
    assert_same_run(Path("file"), reference)


def test_an_interrupt_saves_the_run(cli, own):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            engine.train({str(cli.config("toy"))!r}, "train.epochs=9999", run_dir="run")
        except KeyboardInterrupt:
            print("the notebook goes on")
    """
    running = notebook(cli, code)
    until(Path("run/best.pt").exists)
    os.kill(running.pid, signal.SIGINT)
    assert "the notebook goes on" in running.wait().out
    assert record(Path("run"))["error"] == "interrupted by SIGINT"
