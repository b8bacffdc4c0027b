import csv
from pathlib import Path

import numpy as np
import pytest

from harness import like, table

RUN = Path("run")


PREDICTING = """
    def read_inputs(self, inputs):
        return [(text, {sample}) for n, text in enumerate(inputs)]
"""


def test_outputs_that_hold_a_scalar_are_predicted_for_each_sample(cli, own):
    own(like("OutputsWithScalar", PREDICTING.format(sample="torch.full([4], n / 2)")))()
    for row in table(cli.run("predict.py", RUN, "a", "b", "c")):
        *logits, penalty = (float(row[f"output_{n}"]) for n in range(4))
        assert penalty == pytest.approx(np.mean(np.square(logits)), rel=1e-5)


def test_a_first_dimension_that_equals_the_batch_size_by_chance_is_not_cut(cli, own):
    by_class = """
    def forward(self, model, inputs):
        return model(inputs).T

    def loss(self, outputs, targets):
        return super().loss(outputs.T, targets)

    def measure(self, outputs, targets):
        return {}
    """
    own(like("Plain", by_class + PREDICTING.format(sample="torch.full([4], float(text))")))()
    together = table(cli.run("predict.py", RUN, "1", "2", "3"))
    assert together[1:2] == table(cli.run("predict.py", RUN, "2"))


def test_a_part_without_a_batch_dimension_keeps_a_first_dimension_of_one(cli, own):
    one_box = """
    def forward(self, model, inputs):
        return {"logits": model(inputs), "penalty": inputs.sum(), "boxes": torch.ones(1, 4)}

    def describe(self, output):
        return {name: list(each.shape) for name, each in output.items()}
    """
    own(like("OutputsWithScalar", one_box + PREDICTING.format(sample="torch.ones(4)")))()
    (row,) = table(cli.run("predict.py", RUN, "a"))
    assert (row["logits"], row["boxes"]) == ("[3]", "[1, 4]")


def test_packed_sequences_are_predicted_as_they_are_alone(cli, own):
    own(like("PackedSequences", PREDICTING.format(sample="torch.ones(int(text), 1)")))()
    together, alone = (table(cli.run("predict.py", RUN, *given)) for given in ("143", "4"))
    assert float(together[1]["output_0"]) == pytest.approx(float(alone[0]["output_0"]), rel=1e-5)


def test_a_collate_that_needs_real_targets_is_named_in_prediction(cli, own):
    own(like("MeanOverTokens", PREDICTING.format(sample="torch.ones(3).long()")))()
    done = cli.run("predict.py", RUN, "a", status=2)
    assert "each sample that collate() gets is (inputs, 0)" in done.err


def test_predictions_keep_the_columns_that_the_first_row_lacks(cli, own):
    own("""
        class Own(Task):
            def fit(self, run): return {"val/loss": 0}
            def load_model(self, run_dir): return None
            def predict(self, model, inputs): return [{"id": 0}, {"id": 1, "box": 0.5}]
    """)()
    cli.run("predict.py", RUN, "a", "-o", "out.csv")
    assert list(csv.reader(Path("out.csv").read_text().splitlines())) == [
        ["id", "box"],
        ["0", ""],
        ["1", "0.5"],
    ]
