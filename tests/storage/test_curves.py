from pathlib import Path

import pytest

from engine.storage import media
from engine.storage.curves import Tail
from harness import history

RUN = Path("run")


CONTINUING = """
    class Own(Task):
        def fit(self, run):
            saved = run.dir / "saved"
            for epoch in range(int(saved.read_text()) if saved.exists() else 0, 4):
                run.log({"train/loss": epoch}, step=100 * epoch)
                run.log({"val/loss": epoch}, step=epoch)
                if epoch == 2 and "CRASH" in os.environ:
                    os.kill(os.getpid(), 9)
                if "FORGETFUL" not in os.environ:
                    saved.write_text(str(epoch + 1))
            return {"val/loss": 0}
"""


@pytest.mark.parametrize("kind", ["CAREFUL", "FORGETFUL"])
def test_a_general_task_shows_each_point_once_whether_it_continues_or_starts_over(own, kind):
    train = own(CONTINUING)
    train(CRASH=1, status=-9, **{kind: 1})
    train()
    for name, steps in (("train/loss", [0, 100, 200, 300]), ("val/loss", [0, 1, 2, 3])):
        assert [row["step"] for row in history(RUN) if name in row] == steps


def test_a_tail_gives_each_whole_row_once_and_notices_a_rewrite(tmp_path):
    tail, path = Tail(tmp_path / "metrics.jsonl"), tmp_path / "metrics.jsonl"
    assert tail.read() == ([], False)
    path.write_text('{"step": 1}\n{"st')
    assert tail.read() == ([{"step": 1}], True)
    path.write_text('{"step": 1}\n{"step": 2}\n')
    assert [tail.read(), tail.read()] == [([{"step": 2}], False), ([], False)]
    path.write_text('{"step": 1}\n{"step": 3}\n{"step": 4}\n')
    assert tail.read() == ([{"step": 1}, {"step": 3}, {"step": 4}], True)


def test_media_keep_their_order_past_a_hundred_million_steps():
    RUN.mkdir()
    steps = [5, 99_999_999, 100_000_000, 2_000_000_000]
    for step in steps:
        media.save(RUN, "sample", step, ".txt", b"text")
    (RUN / "media/notes.txt").touch()
    assert [media.step_of(path) for path in media.logged(RUN)] == steps
