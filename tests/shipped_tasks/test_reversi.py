import os
import signal
from pathlib import Path

import numpy as np
import pyspiel
import pytest
import torch

from engine import InputError
from harness import assert_same_run, config_of, history, record, table, weights
from tasks.reversi import board
from tasks.reversi.games import Games
from tasks.reversi.matches import greedy_player, play_match, random_player
from tasks.reversi.notation import NAMES, read_moves
from tasks.reversi.replay import Replay, Transitions
from tasks.reversi.self_play import SelfPlay
from tasks.reversi.task import ReversiTask

TINY = ["model={channels: 4, layers: 2, hidden: 8}", "loader.batch_size=16", "train.epochs=3"]
TINY += ["play={games: 8, batches_per_epoch: 30, memory: 400, warmup_moves: 20}"]
TINY += ["dqn={double: true, lookahead: 3, target_every_batches: 7}", "play.epsilon_batches=80"]
TINY += ["matches={val_games: 6, test_games: 6}", "train.eval_every_epochs=1", "hardware.threads=1"]
WIPE_OUT = "e6f4e3f6g5d6e7f5c5"  # the shortest game: black has every disc


def random_moves(games, rng):
    return board.random_actions(games.legal, rng.random(len(games.own)))


# The rules


def test_move_tree_counts_to_depth_nine():
    games, counts, passes = Games(1), [], []
    own, other = games.own, games.other
    for depth in range(1, 10):
        position, action = board.action_mask(board.legal_squares(own, other)).nonzero()
        counts.append(len(action))
        passes.append(board.PASS in action)
        if depth < 9:
            own, other = board.play(own[position], other[position], action)
    assert counts == [4, 12, 56, 244, 1396, 8200, 55092, 390216, 3005288]
    assert passes == [False] * 8 + [True]


def test_random_games_agree_with_openspiel_move_by_move():
    othello, games, rng = pyspiel.load_game("othello"), Games(50), np.random.default_rng(0)
    states, passes, finished = [othello.new_initial_state() for _ in range(50)], 0, 0
    for _ in range(200):
        masks, planes = board.action_mask(games.legal), board.planes(games.own, games.other)
        actions = random_moves(games, rng)
        ended, lead = games.step(actions)
        for game, state in enumerate(states):
            player = state.current_player()
            assert masks[game].nonzero()[0].tolist() == state.legal_actions()
            assert planes[game].ravel().tolist() == state.observation_tensor(player)[64:]
            state.apply_action(int(actions[game]))
            assert ended[game] == state.is_terminal()
            if state.is_terminal():
                _, own, other = np.reshape(state.observation_tensor(player), (3, 64)).sum(1)
                assert lead[game] == own - other and np.sign(lead[game]) == state.returns()[player]
                states[game], finished = othello.new_initial_state(), finished + 1
        passes += (actions == board.PASS).sum()
    assert finished >= 150 and passes > 20


def test_an_illegal_action_is_refused():
    for action in (0, board.PASS):
        with pytest.raises(ValueError, match="game 1"):
            Games(2).step(np.array([NAMES.index("f5"), action]))


def test_random_actions_take_each_legal_one_equally_often():
    squares = [0, 5, 31, 32, 63]
    legal = np.full(1000, np.bitwise_or.reduce(board.DISC[squares]))
    drawn = board.random_actions(legal, (np.arange(1000) + 0.5) / 1000)
    assert drawn.tolist() == np.repeat(squares, 200).tolist()


def middle_games(count=64, moves=40):
    games, rng = Games(count), np.random.default_rng(1)
    for _ in range(moves):
        games.step(random_moves(games, rng))
    return games, random_moves(games, rng)


def test_the_eight_symmetries_commute_with_the_rules():
    (games, actions), symmetries = middle_games(), np.arange(64) % 8
    own, other = (board.turned(boards, symmetries) for boards in (games.own, games.other))
    after = board.play(own, other, board.turned_actions(actions, symmetries))
    expected = [board.turned(b, symmetries) for b in board.play(games.own, games.other, actions)]
    np.testing.assert_array_equal(after, expected)
    assert len(set(board.turned(np.full(8, games.own[0]), np.arange(8)))) == 8


def test_the_greedy_player_flips_the_most_discs():
    games, _ = middle_games(16)
    chosen = greedy_player(games.own, games.other, np.random.default_rng(0).random(16))
    for own, other, action, mask in zip(
        games.own, games.other, chosen, board.action_mask(games.legal), strict=True
    ):
        after = {
            legal: int(board.play(own[None], other[None], np.array([legal]))[1][0]).bit_count()
            for legal in mask.nonzero()[0]
        }
        assert after[action] == max(after.values())


def test_a_match_alternates_colours_and_scores_for_the_player():
    def scripted(own, other, draws):
        played = board.count(own | other) - 4
        return np.array([NAMES.index(WIPE_OUT[2 * n : 2 * n + 2]) for n in played])

    assert play_match(scripted, scripted, 4, np.random.default_rng(0)).tolist() == [13, -13] * 2
    leads = play_match(random_player, random_player, 2000, np.random.default_rng(0))
    assert abs(np.mean(leads > 0) - np.mean(leads < 0)) < 0.06


# DQN


def test_a_million_transitions_fit_in_100_mb():
    ring = Replay(1_000_000, 256).ring
    assert ring.size > 999_000 and ring.nbytes < 20e6


def test_the_ring_gives_true_successors_and_never_looks_past_a_games_end():
    replay, ends = Replay(20, 2), {4, 17, 19, 23}
    for move in range(25):  # `own` is the move's number, and `other` the game's
        replay.add(own=move, other=[0, 1], action=0, ended=[move in ends, False], lead=move)
    np.random.seed(0)
    sample = replay.sample(500, lookahead=3)
    assert set(sample.own) == set(range(15, 22))
    for own, game, _, moves, ended, lead, next_own, next_game in zip(*sample, strict=True):
        end = next((move for move in range(own, own + 3) if move in ends and game == 0), None)
        if end is None:
            assert (moves, ended, next_own, next_game) == (3, False, own + 3, game)
        else:
            assert (moves, ended, lead) == (end - own + 1, True, end)


@pytest.mark.parametrize("double, estimate", [("false", 0.5), ("true", 0.25)])
def test_targets_mask_actions_and_flip_the_sign_with_each_move(double, estimate):
    class Fixed(torch.nn.Module):
        def __init__(self, **values):
            super().__init__()
            self.values = torch.nn.Parameter(torch.tensor([values.get(n, 0.0) for n in NAMES]))

        def forward(self, planes):
            return self.values.repeat(len(planes), 1)

    config = config_of("reversi", "dqn.gamma=0.9", f"dqn.double={double}")
    source, start = SelfPlay(config, ReversiTask(config).values), Games(5)
    source.model, source.target = Fixed(a1=1.0, d3=0.9), Fixed(a1=1.0, f5=0.5, d3=0.25)
    moves, lead = np.array([1, 2, 1, 2, 3]), np.array([0, 0, 10, 10, -4])
    sample = Transitions(None, None, None, moves, lead != 0, lead, start.own, start.other)
    expected = [-0.9 * estimate, 0.81 * estimate, 1, -0.9, -0.81]
    np.testing.assert_allclose(source.targets(sample), expected, rtol=1e-6)


def test_epsilon_falls_in_a_straight_line_and_stays():
    config = config_of("reversi", "play={epsilon_start: 1, epsilon_end: 0.2, epsilon_batches: 100}")
    epsilon = SelfPlay(config, None).epsilon
    assert [epsilon(n) for n in (0, 50, 100, 900)] == pytest.approx([1, 0.6, 0.2, 0.2])


def test_the_large_config_is_the_reference_network():
    config = config_of("reversi_large")
    model = ReversiTask(config).build_model()
    convolutions = 9 * 192 * (2 + 9 * 192) + 10 * 2 * 192
    dense = (192 * 64 + 1) * 256 + 257 * 65
    assert sum(p.numel() for p in model.parameters()) == convolutions + dense
    assert config.play.games == 256 and model(torch.ones(2, 2, 8, 8) * 9).abs().max() <= 1


# Whole runs


def test_a_short_run_learns_to_beat_the_random_player(cli):
    keys = ["model={channels: 16, layers: 2}", "play={games: 128, epsilon_batches: 100}"]
    keys += ["loader.batch_size=128", "play.batches_per_epoch=600", "train.epochs=1"]
    metrics = cli.train("reversi", "run", *keys).result["metrics"]
    assert metrics["test/win_rate"] > 0.7  # a random player wins 48%
    assert metrics["test/win_rate"] != metrics["val/win_rate"]  # other games
    assert cli.run("evaluate.py", "run").result.items() <= metrics.items()

    rows = table(cli.run("predict.py", "run", "f5d6c3", "start", WIPE_OUT))
    after = pyspiel.load_game("othello").new_initial_state()
    for move in ("f5", "d6", "c3"):
        after.apply_action(NAMES.index(move))
    first = [row for row in rows if row["position"] == "f5d6c3"]
    assert sorted(NAMES.index(row["move"]) for row in first) == after.legal_actions()
    values = [float(row["value"]) for row in first]
    assert values == sorted(values, reverse=True) and first[0]["player"] == "white"
    assert len(rows) == len(first) + 4 + 1 and rows[-1]["move"] == "game over"
    assert [rows[-1][key] for key in ("winner", "black_discs", "white_discs")] == [
        "black",
        "13",
        "0",
    ]
    assert "move 2, a1, is illegal" in cli.run("predict.py", "run", "f5a1", status=2).err


def test_a_finished_games_winner_and_discs_are_openspiels():
    rng, winners = np.random.default_rng(0), set()
    for _ in range(60):
        state = pyspiel.load_game("othello").new_initial_state()
        while not state.is_terminal():
            state.apply_action(rng.choice(state.legal_actions()))
        _, black, white = np.reshape(state.observation_tensor(0), (3, 64)).sum(axis=1)
        winner = {1: "black", 0: "draw", -1: "white"}[state.returns()[0]]
        moves = "".join(NAMES[action] for action in state.history() if action != board.PASS)
        expected = {"winner": winner, "black_discs": black, "white_discs": white}
        assert read_moves(moves).result() == expected
        winners.add(winner)
    assert len(winners) == 3


def test_move_lists_may_leave_passes_out():
    def same(one, two):
        return [*map(str, read_moves(one))] == [*map(str, read_moves(two))]

    forced = "f5f6d3g5h5h4f7h6"
    assert read_moves(forced).legal() == [board.PASS]
    reply = NAMES[read_moves(forced + "pass").legal()[0]]
    assert same(forced + reply, f"{forced} pass {reply}") and same("F5, D6", "f5d6")
    for text, message in [("f5d", "move 2, d, is not"), (WIPE_OUT + "a1", "the game is over")]:
        with pytest.raises(InputError, match=message):
            read_moves(text)


def test_kill_and_resume_is_bit_identical_with_memory_games_and_both_networks(cli):
    keys = [*TINY, "optim.l2=1e-4", "train={checkpoint_every_steps: 4, accumulate: 2, epochs: 5}"]
    cli.train("reversi", "whole", *keys)
    command = ["train.py", "-c", cli.config("reversi"), "--run-dir", "parts", *keys]
    for attempt, signum in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]):
        held = f"held-{attempt}"  # each gets a little further than an epoch
        running = cli.start(*command, HOLD_AT_SAVE=7, HELD_FILE=held).until_held(held)
        os.kill(running.pid, signum)
        running.wait(-9 if signum == signal.SIGKILL else 143)
    cli.run("train.py", "--resume", "parts")
    assert_same_run(Path("whole"), Path("parts"))
    whole, parts = (torch.load(f"{run}/last.pt")["source"] for run in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    assert whole["replay"]["written"] == 20 + 150 and record(Path("parts"))["exact"]
    assert history(Path("parts"))[-1]["train/l2"] > 0


def test_running_out_of_memory_splits_self_play_and_matches(cli):
    (cli.project / "tasks/cramped.py").write_text(
        "import torch\nfrom tasks.reversi import ReversiTask\n\n"
        "class Cramped(ReversiTask):\n"
        "    def forward(self, model, inputs):\n"
        "        if len(inputs) > 4:\n"
        "            raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "        return model(inputs)\n"
    )
    keys = [*TINY, "hardware.micro_batch=4", "train.epochs=1"]  # BatchNorm is cut only on request.
    try:
        err = cli.train("reversi", "cramped", *keys, "task=cramped").err
    finally:
        (cli.project / "tasks/cramped.py").unlink()
    assert "now 4 at a time in evaluation" in err
    cli.train("reversi", "asked", *keys)
    torch.testing.assert_close(weights(Path("cramped")), weights(Path("asked")), atol=1e-3, rtol=0)


def test_data_parallel_trains_and_ddp_is_refused(cli):
    cli.train("reversi", "run", *TINY, "hardware.strategy=dp", "train.epochs=1")
    assert "body.0.weight" in weights(Path("run"))
    assert "loss" in cli.run("doctor.py", "-c", "run/config.yaml").out
    with pytest.raises(InputError, match="hardware.strategy=dp"):
        config_of("reversi", "hardware.devices=2")
