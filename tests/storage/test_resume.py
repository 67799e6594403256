import lzma
import shutil
import signal
from pathlib import Path

import pytest
import torch

import impala
from benchmarks.watching import wait_for
from helpers import DATA, assert_same_tensors, load, read_metrics, read_tensorboard
from toy_envs import Counter

SMALL = {"env": "CartPole-v1", "actors": 0}
# Sizes that divide nothing, and games that end.
EXACT = {
    "game_name": "breakout", "sticky_actions": 0.25, "lstm": True, "deterministic": True,
    "envs_per_actor": 2, "length": 7, "batch_size": 3, "replay_ratio": 0.5, "replay_batches": 3,
    "device": "cpu", "image_dim": 42, "lstm_units": 32,
}  # fmt: skip


def episodes(logdir):
    rows = read_metrics(logdir, "episode_return")
    return [(row["step"], row["episode_return"], row["episode_length"]) for row in rows]


def assert_same_run(path, logdir):
    ours, unbroken = load(path), load("unbroken.pt")
    assert ours["step"] == unbroken["step"]
    assert_same_tensors(ours["network"], unbroken["network"])
    assert_same_tensors(ours["learner"]["optimizer"], unbroken["learner"]["optimizer"])
    assert episodes(logdir) == episodes("unbroken") != []


@pytest.mark.slow
def test_killed_and_resumed_equals_unbroken(program):
    flags = EXACT | {"actors": 2, "total_steps": 2500}
    impala.train(**flags, save_path="unbroken.pt", logdir="unbroken")

    run = program(**flags, checkpoint_seconds=0.5)
    wait_for(run.actors)[0].kill()
    run.wait_for_steps(300)
    run.actors()[-1].kill()
    wait_for(lambda: run.progress()["actor_restarts"] == 2)
    wait_for(lambda: load()["step"] > 600)
    run.process.kill()
    run.finish(-signal.SIGKILL)

    run = program(**flags)
    wait_for(lambda: "Watch with" in run.stderr)
    run.wait_for_steps(300)
    run.process.terminate()
    run.finish(143)
    assert load()["step"] < 2500

    impala.train()  # every setting comes from the checkpoint
    assert_same_run("checkpoint.pt", "logs")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_exact_resume_in_one_process():
    impala.train(**EXACT, actors=0, total_steps=900, save_path="unbroken.pt", logdir="unbroken")
    impala.train(**EXACT, actors=0, total_steps=400, logdir="logs")
    impala.train(total_steps=900)
    assert_same_run("checkpoint.pt", "logs")


@pytest.mark.slow
def test_a_run_from_before_clip_from_and_averaging_resumes_exactly():
    flags = EXACT | {"actors": 0, "clip_from": "actor", "average_updates": 1}
    impala.train(**flags, total_steps=500, save_path="unbroken.pt", logdir="unbroken")
    impala.train(**flags, total_steps=250, logdir="logs")
    old = load()
    for name in ("clip_from", "average_updates"):
        del old["config"][name]
        old["given"].remove(name)
    torch.save(old, "checkpoint.pt")
    impala.train(total_steps=500)
    assert_same_run("checkpoint.pt", "logs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "recorded", "share"),
    [
        ({"game_name": "pong"}, True, 1 / 16),
        ({"game_name": "pong"}, False, 1 / 4),
        ({"game_name": "pong,boxing"}, True, 1 / 4),
        ({"env": "CartPole-v1"}, True, 1 / 4),
    ],
)
def test_where_the_learning_rate_of_a_long_run_ends(task, recorded, share):
    """A checkpoint that has not `recorded` a floor keeps the one that it was trained with."""
    sizes = {"actors": 0, "envs_per_actor": 2, "batch_size": 2, "learner_threads": 1}
    impala.train(**task, **sizes, total_steps=32, lr=0.001, logdir="logs")
    saved = load() | {"step": 10**7}
    if not recorded:
        del saved["config"]["lr_floor"]
    torch.save(saved, "checkpoint.pt")
    impala.train(actors=0, total_steps=10**7 + 64, resume_warmup=0)
    assert read_metrics(key="lr")[-1]["lr"] == pytest.approx(0.001 * share)


@pytest.mark.slow
def test_the_seed_decides_the_weights_of_any_environment(capsys):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        impala.train(
            env="CartPole-v1",
            actors=2,
            deterministic=True,
            seed=seed,
            total_steps=4000,
            save_path=name,
        )
    assert_same_tensors(load("a")["network"], load("b")["network"])
    assert not load("a")["network"]["policy.weight"].equal(load("c")["network"]["policy.weight"])
    assert "cannot save its state" in capsys.readouterr().err


def test_a_resume_continues_counters_schedule_and_curve():
    first = impala.train(**SMALL, total_steps=1280, lr=0.001, lr_schedule="linear", max_seconds=999)
    second = impala.train(actors=0, total_steps=2560, log_seconds=1e-9)
    assert second.logdir == first.logdir and len(list(Path("runs").iterdir())) == 1
    assert second.step == 2560 and second.seconds > first.seconds
    assert second.metrics["updates"] == 2 * first.metrics["updates"]
    rows = [row for row in read_metrics(first.logdir, "lr") if row["step"] == 1920]
    assert rows[-1]["lr"] == pytest.approx(0.00025)
    assert "max_seconds" not in load()["config"]
    steps = [event.step for event in read_tensorboard(first.logdir).Scalars("episode/return")]
    assert steps == [step for step, _, _ in episodes(first.logdir)] == sorted(steps)

    before = load()
    assert impala.train().step == 2560
    assert_same_tensors(load()["network"], before["network"])
    assert_same_tensors(load()["learner"]["optimizer"], before["learner"]["optimizer"])


def test_flags_beat_the_file_which_beats_the_checkpoint():
    impala.train(**SMALL, total_steps=128, gamma=0.5, lr=0.1, entropy_cost=0.3, decay=0.8)
    Path("my.yaml").write_text("lr: 0.2\nentropy_cost: 0.4\noptimizer: adam\n")
    result = impala.train(config="my.yaml", actors=0, total_steps=256, entropy_cost=0.5)
    config = load()["config"]
    assert (config["gamma"], config["lr"], config["entropy_cost"]) == (0.5, 0.2, 0.5)
    assert config["optimizer"] == "adam" and "decay" not in config
    impala.train(config=result.logdir / "config.yaml")
    assert load()["config"] == config


def test_the_best_checkpoint_stays_when_the_score_falls():
    for steps, reward in ((128, 1), (256, 5), (384, 2)):
        impala.train(env=lambda pay=reward: Counter(reward=pay), actors=0, total_steps=steps)
    assert (load()["step"], load("checkpoint.best.pt")["step"]) == (384, 256)
    Path("checkpoint.pt").unlink()
    impala.train(**SMALL, total_steps=1000)
    (earlier,) = Path().glob("checkpoint.best.*.pt")
    assert load(earlier)["step"] == 256 and load("checkpoint.best.pt")["step"] == 1024


def test_the_same_command_with_a_load_path_does_not_start_over():
    impala.train(**SMALL, total_steps=128, save_path="a.pt")
    start = Path("a.pt").read_bytes()
    impala.train(actors=0, load_path="a.pt", save_path="b.pt", total_steps=640)
    assert impala.train(actors=0, load_path="a.pt", save_path="b.pt", total_steps=256).step == 640
    assert Path("a.pt").read_bytes() == start


def test_a_run_survives_a_move_and_odd_names(monkeypatch):
    name = "a b/$HOME;'é' [x]%s{0}"
    impala.train(**SMALL, total_steps=128, save_path=f"old/{name}.pt", logdir=f"old/{name}")
    Path("old").rename("new")
    result = impala.train(actors=0, total_steps=256, save_path=f"new/{name}.pt")
    assert result.logdir == Path("new", name).resolve()
    assert [row["step"] for row in read_metrics(result.logdir, "fps")] == [128, 256]


@pytest.mark.slow
def test_format_1_resumes_with_its_logs():
    shutil.copytree(DATA / "format_1", ".", dirs_exist_ok=True)
    old, old_rows = load("cartpole.pt"), read_metrics("cartpole")
    policy = impala.load_policy("cartpole.pt", greedy=True)
    assert policy.play(policy.make_env(), episode=0)[0] > 200
    result = impala.train(save_path="cartpole.pt", actors=0, total_steps=old["step"] + 1000)
    assert result.metrics["updates"] > old["learner"]["updates"]
    assert read_metrics("cartpole")[: len(old_rows)] == old_rows
    assert len(read_tensorboard("cartpole").Scalars("episode/return")) == result.metrics["episodes"]


@pytest.mark.slow
def test_format_1_resumes_its_emulators(capsys):
    Path("checkpoint.pt").write_bytes(lzma.decompress((DATA / "format_1/pong.pt.xz").read_bytes()))
    step = load()["step"]
    result = impala.train(total_steps=step + 500, logdir="logs")
    assert "new episodes" not in capsys.readouterr().err
    # No game of Pong is as short as these steps, so it began before the checkpoint.
    assert result.step == step + 500 and episodes("logs")[0][2] > 700
