import os
from collections import deque
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

from engine import InputError
from engine.script.config import Source
from engine.script.events import EventFiles
from engine.script.metrics import JsonFile, Output

PRINTED = (
    "\r 10%|█         | loss=0.5\r 20%|██        | loss=0.5\r100%|██████████| loss=0.25\n"
    "\x1b[1;32mloss=\x1b[0m1e-05.\r\n"
    'INFO {"eval": {"acc": 0.75}, "note": "é"}\n{"eval": 3}\n[1]\n{"broken\n'
    "loss=0.25, and with no line break"
).encode()


@given(st.lists(st.integers(0, len(PRINTED)), max_size=8).map(sorted))
def test_points_do_not_depend_on_how_the_output_is_cut_up(cuts):
    sources = {"loss": Source(pattern=r"loss=([\d.]+)"), "acc": Source(json_key="eval.acc")}
    output = Output(sources, last_lines := deque())
    pieces = [PRINTED[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    found = [point for piece in [*pieces, b"\n"] for point in output.feed(piece)]
    assert found == [("loss", 0.5), ("loss", 0.25), ("loss", 1e-5), ("acc", 0.75), ("loss", 0.25)]
    assert list(last_lines)[:2] == ["100%|██████████| loss=0.25", "loss=1e-05."]


def test_a_file_of_json_lines_is_read_from_where_it_stood():
    (path := Path("log.jsonl")).write_text('{"acc": 0.1}\n')
    follower = JsonFile(path, "val/acc", "acc")
    with path.open("a") as file:
        file.write('{"acc": 0.2}\n{"other": 1}\n{"acc": 0.')
    assert list(follower.read(is_closed=False)) == [("val/acc", 0.2)]
    path.write_text('{"acc": 0.3}\n{"acc": 0.4}')
    assert list(follower.read(is_closed=False)) == [("val/acc", 0.3)]
    assert list(follower.read(is_closed=True)) == [("val/acc", 0.4)]


def test_an_earlier_trials_file_counts_only_once_it_is_written_again():
    (path := Path("result.json")).write_text('{"acc": 1}')
    os.utime(path, (0, 0))
    assert list(JsonFile(path, "val/acc", "acc").read(is_closed=True)) == []
    follower = JsonFile(path, "val/acc", "acc")
    path.write_text('{"acc": 1}')
    assert list(follower.read(is_closed=True)) == [("val/acc", 1)]


@pytest.mark.parametrize("pattern", [r"acc: ([\d.]+)", r"acc: (\d+\.\d+)", r"acc: (\S+)"])
@pytest.mark.parametrize("number", ["nan", "NaN", "-inf", "-0.5", "-1.5e-05", "2.5"])
def test_a_pattern_for_digits_does_not_hide_a_diverged_run(pattern, number):
    output = Output({"acc": Source(pattern=pattern)}, deque())
    [(_, found)] = output.feed(f"[info] run-3 acc: {number}, lr -1\n".encode())
    assert repr(found) == repr(float(number))


def test_the_last_words_are_the_exception_and_not_what_follows_it():
    output = Output({}, deque())
    assert not list(output.feed(b"Traceback:\nValueError: boom\nmore\n\nSet HYDRA_FULL_ERROR=1\n"))
    assert output.last_words() == "ValueError: boom"


@pytest.mark.parametrize("new_style", [False, True])
def test_events_are_read_as_they_are_written(new_style):
    with SummaryWriter("logs/earlier") as writer:
        writer.add_scalar("acc", 9, 0)
    events = EventFiles(Path("logs"), "val/acc", "acc", is_shared=False)
    with SummaryWriter("logs/now") as writer:
        for value in (0.25, 0.5):
            writer.add_scalar("acc", value, 100, new_style=new_style)
            writer.add_text("other", "text")
            writer.flush()
            assert list(events.read()) == [("val/acc", value)]
    with SummaryWriter("logs/train") as writer:
        writer.add_scalar("acc", 1, 0)
    with pytest.raises(InputError, match="in both logs/now and logs/train"):
        list(events.read())


def test_in_a_shared_folder_only_the_programs_own_events_count():
    ours, theirs = (EventFiles(Path("logs"), "val/acc", "acc", is_shared=True) for _ in range(2))
    ours.pids.add(os.getpid())
    with SummaryWriter("logs") as writer:
        writer.add_scalar("acc", 0.5, 0)
    assert (list(ours.read()), list(theirs.read())) == ([("val/acc", 0.5)], [])


def points(source, text):
    return [value for _, value in Output({"m": source}, deque()).feed(f"{text}\n".encode())]


def test_the_last_words_are_not_those_of_a_stack_dump():
    output = Output({}, deque())
    dump = "Fatal Python error: Aborted\n\nCurrent thread 0x7f (most recent call first):\n"
    dump += '  File "main.py", line 3 in <module>\n\nExtension modules: numpy (total: 1)\n'
    assert not list(output.feed(dump.encode()))
    assert output.last_words() == "Fatal Python error: Aborted"


@pytest.mark.parametrize("source", [Source(json_key="acc"), Source(pattern=r"'acc': (\S+)")])
@pytest.mark.parametrize(
    "line",
    [
        "{'loss': nan, 'acc': 0.75, 'epoch': 1.0}",
        "{'loss': '0.41', 'acc': '0.75'}",
        " 50%|█  | 1/2 [00:01<00:01] {'acc': np.float64(0.75), 'done': True} {took 3 s}",
        "INFO OrderedDict({'by class': {0: -inf}, 'acc': tensor(0.7500, device='cuda:0')})",
    ],
)
def test_a_printed_python_dict_is_read(source, line):
    assert points(source, line) == [0.75]


@pytest.mark.parametrize(
    "text",
    [
        "epoch 1 - acc: 0.9 - val_acc: 0.9",
        "acc: 0.9\nval/acc: 0.8",
        "Train acc: 0.9\nValidation acc: 0.8",
        "[train] loss 1, acc: 0.9\n[eval] loss 2, acc: 0.8",
        "epoch 1 acc: 0.9\nTest acc: 0.8",
        "cats acc: 0.9 dogs acc: 0.8",
        "top1 acc: 0.7\ntop5 acc: 0.9",
    ],
)
def test_a_pattern_that_matches_two_metrics_is_refused(text):
    with pytest.raises(InputError, match="matches two different metrics"):
        points(Source(pattern=r"acc: (\S+)"), text)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"acc: (\S+)", "Epoch 9 acc: 0.5\nTraining is over. Final acc: 0.75"),
        (r"acc: (\S+)", "epoch 1 acc: 0.5 epoch 2 acc: 0.75"),
        (r"acc: (\S+)", "Training: 10%| val_acc: 0.5\nValidation: 20%| val_acc: 0.75"),
        (r"\bacc: (\S+)", "acc: 0.5 - val_acc: 0.1\nacc: 0.75 - val_acc: 0.2"),
        (r" - acc: (\S+)", "9ms/step - acc: 0.5\n1s/step - acc: 0.75"),
        (r"Epoch \d+.*val (\S+)", "Epoch 1 train 0.9 val 0.5\nEpoch 2 saved, val 0.75"),
    ],
)
def test_one_metric_amid_changing_words_is_one_curve(pattern, text):
    assert points(Source(pattern=pattern), text) == [0.5, 0.75]
