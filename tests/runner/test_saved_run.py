"""Using a run whose folder has been moved."""

from pathlib import Path

import pytest
import torch

from engine import load_run
from harness import record

TABLE = 'input,prediction\n"0,0",inside\n"0.9,0.9",outside\n'


@pytest.fixture(scope="module")
def moved(once):
    with once() as cli:
        assert cli.train("starter", "run").result["metrics"]["test/accuracy"] > 0.95
        return Path("run").rename("moved").absolute()


def test_predict_py_writes_a_row_for_each_input(cli, moved):
    assert cli.run("predict.py", moved, "0,0", "0.9,0.9").out == TABLE


def test_an_input_with_a_minus_is_neither_a_flag_nor_a_formula(cli, moved):
    assert cli.run("predict.py", moved, "-0.1,0").out.endswith('"\'-0.1,0",inside\n')


def test_a_bad_input_leaves_the_output_file_as_it_was(cli, moved):
    cli.run("predict.py", moved, "0,0", "0.9,0.9", "-o", "out.csv")
    refused = cli.run("predict.py", moved, "0,0", "x", "-o", "out.csv", status=2)
    assert "'x' is not a point" in refused.err and Path("out.csv").read_text() == TABLE


def test_load_run_gives_the_config_the_metrics_and_the_model(moved):
    run = load_run(moved)
    assert run.predict(["0,0"]) == [{"input": "0,0", "prediction": "inside"}]
    assert (run.config.model.hidden, run.metrics) == (32, record(moved)["metrics"])
    assert not run.model.training and run.model(torch.zeros(1, 2)).argmax() == 1
