"""Which checkpoint, logs and settings belong together. docs/checkpoints.md states the rule."""

import json
import random
import re
import shlex
import shutil
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml

import impala
from helpers import DATA, exhaustive, load, read_metrics, snapshot
from impala.storage import checkpoint as checkpoints


class Pays(gym.Env):
    """Every episode is four steps long, and its return is `Pays.mark`, or else `pay`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    mark = None

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "float32"), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 4
        return np.zeros(1, "float32"), ended * (Pays.mark or self.pay), ended, False, {}


CHUNK = 8
TINY = {
    "env": Pays, "actors": 0, "envs_per_actor": 1, "length": CHUNK, "batch_size": 1,
    "replay_ratio": 0, "mlp_units": 2, "optimizer": "adam", "device": "cpu",
}  # fmt: skip


def train(steps, **keywords):
    return impala.train(**TINY | {"total_steps": steps} | keywords)


def test_a_branch_is_never_overwritten_and_has_its_own_logs():
    parent = train(16, save_path="a.pt")
    branch = train(64, load_path="a.pt", save_path="b.pt")
    train(32, save_path="a.pt")
    assert branch.logdir != parent.logdir
    weights = load("b.pt")["network"]["policy.bias"]
    assert train(64, load_path="a.pt", save_path="b.pt").logdir == branch.logdir
    assert load("b.pt")["network"]["policy.bias"].equal(weights)
    Path("a.pt").unlink()
    assert train(72, load_path="a.pt", save_path="b.pt").logdir == branch.logdir
    assert len(read_metrics(parent.logdir, "episode_return")) == 32 // 4
    assert len(read_metrics(branch.logdir, "episode_return")) == (72 - 16) // 4


def test_an_earlier_checkpoint_cannot_replace_a_later_one():
    train(32, checkpoint_steps=16)
    before = snapshot()
    with pytest.raises(impala.InputError, match=r"training that checkpoint.16.pt lacks.*--run_dir"):
        train(64, load_path="checkpoint.16.pt")
    assert snapshot() == before
    assert train(24, load_path="checkpoint.16.pt", run_dir="back").step == 24


@pytest.mark.parametrize("limit", [{}, {"total_steps": 999, "target_score": 1}])
def test_a_loop_over_seeds_in_one_place_is_refused(limit):
    train(80, seed=1, **limit)
    before = snapshot()
    with pytest.raises(impala.InputError, match=r"seed 1 → 2.*--run_dir"):
        train(80, seed=2, **limit)
    assert snapshot() == before
    assert train(80, seed=1, log_seconds=1, **limit).step == 80


def test_changed_settings_are_listed_and_the_logs_keep_both(capsys):
    train(16, lr=0.1, run_dir="run", silent=True)
    train(32, run_dir="run", silent=True)
    assert capsys.readouterr().err == ""
    train(48, lr=0.2, run_dir="run", silent=True)
    assert "lr 0.1 → 0.2" in capsys.readouterr().err
    rows = map(json.loads, Path("run/settings.jsonl").read_text().splitlines())
    assert [(x["step"], x["settings"]["lr"]) for x in rows] == [(0, 0.1), (16, 0.1), (32, 0.2)]


def test_the_score_starts_afresh_when_the_task_changes():
    assert train(999, env_kwargs={"pay": 10}, target_score=9).reason == "target_score"
    result = train(160, env_kwargs={"pay": 0.5}, target_score=9)
    assert (result.reason, result.score) == ("total_steps", 0.5)
    (earlier,) = Path().glob("checkpoint.best.*.pt")
    assert load(earlier)["run"]["score"] == (True, 10)
    assert load("checkpoint.best.pt")["run"]["score"] == (True, 0.5)


def test_a_copy_leaves_the_originals_logs_alone(monkeypatch):
    logdir = train(16).logdir
    Path("elsewhere").mkdir()
    shutil.copy("checkpoint.pt", "elsewhere")
    train(48)
    before = snapshot(logdir)
    monkeypatch.chdir("elsewhere")
    assert train(32, lr=0.5).logdir != logdir and snapshot(logdir) == before


def test_a_checkpoint_that_was_moved_alone_keeps_its_logs():
    logdir = train(16).logdir
    Path("checkpoint.pt").rename("renamed.pt")
    assert train(32, save_path="renamed.pt").logdir == logdir


def test_a_copy_of_format_1_leaves_the_originals_logs_alone():
    shutil.copytree(DATA / "format_1/cartpole", "cartpole")
    for name in ("cartpole.pt", "copy.pt"):
        shutil.copy(DATA / "format_1/cartpole.pt", name)
    before = snapshot("cartpole")
    impala.train(save_path="copy.pt", actors=0, total_steps=load("copy.pt")["step"] + 1)
    assert snapshot("cartpole") == before


def test_the_hint_for_a_damaged_checkpoint_can_be_followed():
    train(16, run_dir="my run")
    train(32, run_dir="my run")
    Path("my run/checkpoint.pt").write_bytes(b"cut off")
    with pytest.raises(impala.InputError, match="--load_path") as error:
        train(48, run_dir="my run")
    hinted = shlex.split(str(error.value))[-1]
    for steps in (48, 64):
        assert train(steps, run_dir="my run", load_path=hinted).step == steps
    assert len(read_metrics("my run", "episode_return")) == 64 // 4
    assert b"cut off" in snapshot().values()


def once_at(step, action):
    def callback(row):
        if row["step"] == step:
            action()

    return {"callback": callback, "callback_steps": CHUNK}


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: Path(path).rename("moved")])
def test_a_folder_that_goes_away_is_made_again(remove, capsys):
    train(32, run_dir="exp", **once_at(16, lambda: remove("exp")))
    assert "exp was moved or deleted" in capsys.readouterr().err
    assert load("exp/checkpoint.pt")["step"] == 32
    assert yaml.safe_load(Path("exp/config.yaml").read_text())["total_steps"] == 32
    assert train(40, save_path="exp/checkpoint.pt").logdir == Path("exp").resolve()


@pytest.mark.parametrize(
    "take_its_place",
    [lambda: Path("exp").touch(), lambda: shutil.copytree("other", "exp")],
    ids=["a file", "another run"],
)
def test_a_last_save_that_fails_goes_to_a_place_that_is_named(take_its_place):
    train(8, run_dir="other")
    spoil = once_at(16, lambda: (shutil.rmtree("exp"), take_its_place()))
    with pytest.raises(impala.RunError, match="cannot save") as error:
        train(32, save_path="exp/checkpoint.pt", **spoil)
    assert load(re.search(r"is in (.+) instead", str(error.value))[1])["step"] == 32
    assert Path("exp").is_file() or load("exp/checkpoint.pt")["step"] == 8


def test_training_goes_on_during_a_write_which_holds_the_weights_of_its_step(monkeypatch):
    encode, trained_on = checkpoints.encode, threading.Event()

    def slow_encode(checkpoint):
        assert checkpoint["step"] != 16 or trained_on.wait(60)
        return encode(checkpoint)

    monkeypatch.setattr(checkpoints, "encode", slow_encode)
    train(40, checkpoint_steps=16, **once_at(24, trained_on.set))
    assert sorted(Path().glob("checkpoint.[0-9]*")) == [
        Path(f"checkpoint.{n}.pt") for n in (16, 32)
    ]
    # The save at step 16 comes before that chunk's update.
    kept, truth = load("checkpoint.16.pt"), train(8, save_path="one update.pt").save_path
    assert kept["learner"]["updates"] == 1
    assert kept["network"]["policy.bias"].equal(load(truth)["network"]["policy.bias"])


class World:
    """Runs commands on files, and keeps its own account of the training in each checkpoint.

    Each command's episodes pay that command's number, so a row shows who played it. A
    checkpoint's *history* is the number for each of its episodes, known here by its bytes.
    """

    PLACES = ("a.pt", "b.pt", "x/checkpoint.pt", "y/checkpoint.pt")

    def __init__(self, seed):
        self.random, self.histories, self.commands, self.last = random.Random(seed), {}, 0, None

    def history(self, path):
        return self.histories.get(Path(path).read_bytes()) if Path(path).exists() else None

    def place(self, exists=False):
        taken = [place for place in self.PLACES if Path(place).exists()]
        return self.random.choice(taken if exists and taken else self.PLACES)

    def command(self, save_path, load_path=None, kill=False):
        """Returns whether it trained."""
        self.commands = Pays.mark = self.commands + 1
        before, mine, loaded = snapshot(), self.history(save_path), self.history(load_path or "-")
        others = {p: self.history(p) for p in self.PLACES if p != save_path}
        steps = 4 * max(len(mine or ()), len(loaded or ())) + 2 * CHUNK
        folder = Path(save_path).parent
        where = {"run_dir": folder} if folder.name else {"save_path": save_path}
        frozen = {}

        def freeze(row):  # what a SIGKILL at this moment would leave
            frozen.update(snapshot())
            return False

        try:
            at_kill = {"callback": freeze, "callback_steps": CHUNK} if kill else {}
            logdir = train(steps, load_path=load_path, silent=True, **where, **at_kill).logdir
        except impala.InputError:
            assert snapshot() == before
            assert load_path or folder.name, "a plain resume must always work"
            return False
        if kill:
            for path in snapshot().keys() - frozen.keys():
                path.unlink()
            for path, data in frozen.items():
                if data is not False:
                    path.write_bytes(data)

        rows = read_metrics(logdir, "episode_return")
        first = min(row["step"] for row in rows if row["episode_return"] == self.commands) // 4 - 1
        # The scores that a checkpoint carries show which of the two it went on from.
        saved = load(save_path)
        new = (self.commands,) * (saved["step"] // 4 - first)
        (history,) = {
            start + new
            for start in (mine or (), loaded or ())
            if len(start) == first and list(start + new)[-20:] == saved["metrics"]["returns"]
        }
        self.histories[Path(save_path).read_bytes()] = history
        assert history[: len(mine or ())] == (mine or ()), "saved training was lost"
        assert others == {p: self.history(p) for p in others}
        played = history + (self.commands,) * 2 * kill
        assert [row["episode_return"] for row in rows] == list(played[-len(rows) :])
        for path, data in before.items():
            if path.name == "metrics.jsonl" and path.parent.resolve() != logdir:
                assert path.read_bytes() == data
        self.last = save_path, load_path, logdir
        return True

    def train(self):
        self.command(self.place(), kill=self.random.random() < 0.3)

    def branch(self):
        self.command(self.place(), self.place(exists=True), kill=self.random.random() < 0.3)

    def again(self):
        if self.last:
            save_path, load_path, logdir = self.last
            assert self.command(save_path, load_path) and self.last[2] == logdir

    def copy(self, transfer=shutil.copy):
        source, target, self.last = Path(self.place(exists=True)), Path(self.place()), None
        if source.exists() and source != target:
            if source.parent.name and not target.parent.exists():
                whole = shutil.copytree if transfer is shutil.copy else transfer
                whole(source.parent, target.parent)
            else:
                target.parent.mkdir(exist_ok=True)
                transfer(source, target)

    def move(self):
        self.copy(shutil.move)

    def delete(self):
        path, self.last = Path(self.place(exists=True)), None
        if self.random.random() < 0.5:
            path.unlink(missing_ok=True)
        else:
            shutil.rmtree(path.parent.name or "runs", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, *map(exhaustive, range(2, 6))])
def test_no_sequence_of_commands_loses_training_or_mixes_logs(seed, monkeypatch):
    monkeypatch.setattr(Pays, "mark", None)
    monkeypatch.setattr(checkpoints, "_sync", lambda path: None)
    world = World(seed)
    for action in world.random.choices(
        [world.train, world.branch, world.again, world.copy, world.move, world.delete],
        [4, 3, 2, 2, 1, 1],
        k=40,
    ):
        action()
    assert len(world.histories) >= 8
