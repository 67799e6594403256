"""DQN, Ape-X and R2D2 as whole runs."""

import json
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import impala
from benchmarks.watching import wait_for
from helpers import (
    Parts,
    assert_same_tensors,
    exhaustive,
    load,
    read_metrics,
    read_tensorboard,
    settings_for,
)

SMALL = {"env": "CartPole-v1", "actors": 0, "warmup_steps": 256, "logdir": "logs"}


def greedy_mean(path, episodes):
    policy = impala.load_policy(path, greedy=True)
    with policy.make_env() as env:
        return np.mean([policy.play(env, episode)[0] for episode in range(episodes)])


@pytest.mark.slow
def test_dqn_learns_and_writes_the_originals_tags(cli):
    flags = "-a dqn -e CartPole-v1 --out_log logs --num_episodes 5000 --seed 864 --gamma 0.99"
    flags += " --eval_freq 50 --sync_period 5 --n_step 3 --alpha 0.6 --beta 0.4 --target_score 150"
    assert (
        cli(*flags.split(), "--eval_episodes", "2", "--epsilon_steps", 5000, "--max_repeat", 1)[0]
        == 0
    )
    assert read_metrics()[-1]["score"] >= 150 and greedy_mean("checkpoint.pt", 5) > 120
    board, episodes = read_tensorboard(), read_metrics(key="episode_return")
    assert [e.value for e in board.Scalars("train_episode_reward")] == [
        row["episode_return"] for row in episodes
    ]
    assert len(board.Scalars("evaluate_reward")) == len(episodes) // 50 and board.Scalars(
        "value_loss"
    )


@pytest.mark.slow
def test_ape_x_learns_pixels_through_actors_and_names_the_epsilon_of_its_score(cli):
    status, _, said = cli(
        "-a", "ape_x", "-e", "toy_envs:Catch-v0", "--actors", 2, "-s", 5000, "-v", "somewhere",
        "--total_steps", 5000, "--warmup_steps", 500, "--target_period", 20, "--logdir", "logs",
        "--deterministic",
    )  # fmt: skip
    assert status == 0 and "TensorBoard shows" in said and "(ε ≤ 0.0" in said
    assert greedy_mean("checkpoint.pt", 50) >= 0.8
    episodes, last = read_metrics(key="episode_return"), read_metrics()[-1]
    assert len({row["epsilon"] for row in episodes}) == 16
    scored = [row for row in episodes if row["epsilon"] <= 0.01][-20:]
    assert last["score"] == pytest.approx(np.mean([row["episode_return"] for row in scored]))
    assert last["score_epsilon"] == max(row["epsilon"] for row in scored)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_r2d2_solves_a_memory_task_that_ape_x_cannot():
    task = {"env": "toy_envs:Recall-v0", "total_steps": 12_000, "deterministic": True}
    impala.train(algorithm="r2d2", actors=2, lstm_units=64, **task)
    impala.train(algorithm="ape_x", actors=0, save_path="forgetful.pt", **task)
    assert greedy_mean("checkpoint.pt", 200) == 1 and greedy_mean("forgetful.pt", 200) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", exhaustive("ape_x"), "r2d2"])
def test_a_deterministic_resume_equals_an_unbroken_run(algorithm):
    settings = {
        "algorithm": algorithm, "game_name": "breakout", "actors": 0, "deterministic": True,
        "envs_per_actor": 2, "warmup_steps": 64, "replaysize": 400, "batch_size": 4,
        "image_dim": 21, "samples_per_insert": 0.5, "sticky_actions": 0.25,
    }  # fmt: skip
    impala.train(**settings, total_steps=640, save_path="unbroken.pt")
    impala.train(**settings, total_steps=320)
    impala.train(actors=0, total_steps=640)
    resumed, unbroken = load(), load("unbroken.pt")
    assert resumed["learner"]["updates"] == unbroken["learner"]["updates"] > 4
    assert_same_tensors(resumed["network"], unbroken["network"])
    for name in ("target", "optimizer"):
        assert_same_tensors(resumed["learner"][name], unbroken["learner"][name])


def test_a_resumed_run_refills_its_replay_and_keeps_its_schedules():
    first = impala.train(
        algorithm="dqn", **SMALL, total_steps=1024, epsilon_steps=2048, eval_freq=0
    )
    before = load()["learner"]
    assert impala.train(total_steps=1024 + 192).metrics["updates"] == first.metrics["updates"] > 0
    assert_same_tensors(load()["learner"]["target"], before["target"])
    later = [row["epsilon"] for row in read_metrics(key="epsilon") if row["step"] > 1024]
    assert later and max(later) == pytest.approx((0.6 + 0.03) / 2, abs=0.02)
    assert not Path("checkpoint.replay.pt").exists()


@pytest.mark.slow
def test_a_saved_replay_lets_learning_go_on_at_once(capsys):
    first = impala.train(algorithm="r2d2", **SMALL, total_steps=512, save_replay=True, length=4)
    second = impala.train(actors=0, total_steps=640)
    assert second.metrics["updates"] > first.metrics["updates"]
    assert second.metrics["replay_steps"] > 512 and "anew" not in capsys.readouterr().err

    impala.train(actors=0, total_steps=704, replaysize=5000)
    assert "has other sizes" in capsys.readouterr().err
    data = bytearray(Path("checkpoint.replay.pt").read_bytes())
    data[len(data) // 2] ^= 1
    Path("checkpoint.replay.pt").write_bytes(data)
    assert impala.train(actors=0, total_steps=768).step == 768
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_actor_is_replaced_on_its_rung_of_the_ladder(program):
    run = program(algorithm="ape_x", env="CartPole-v1", envs_per_actor=1, warmup_steps=100)
    wait_for(lambda: len({row["epsilon"] for row in read_metrics(key="epsilon")}) == 2)
    for actor in run.actors():
        actor.kill()
    wait_for(lambda: run.progress()["actor_restarts"] == 2)
    step = run.progress()["step"]
    wait_for(
        lambda: len({r["epsilon"] for r in read_metrics(key="epsilon") if r["step"] > step}) == 2
    )
    run.process.send_signal(signal.SIGTERM)
    run.finish(143)
    epsilons = {row["epsilon"] for row in read_metrics(key="epsilon")}
    assert sorted(epsilons) == pytest.approx([0.4**8, 0.4])


@pytest.mark.slow
def test_the_tools_work_on_a_recurrent_q_network(cli):
    impala.train(algorithm="r2d2", **SMALL, total_steps=1024, lstm_units=8)
    assert len(json.loads(cli("eval", "--json", "--episodes", 2)[1])["returns"]) == 2
    assert cli("plot", "logs")[0] == cli("export")[0] == 0
    policy, observation = impala.load_policy("checkpoint.pt", greedy=True), np.float32([0, 1, 0, 1])
    inputs = {
        "observation": observation[None], "last_action": np.zeros((1, 1), np.int64),
        "last_reward": np.zeros(1, np.float32), "state": np.zeros((1, 16), np.float32),
    }  # fmt: skip
    q, action = onnxruntime.InferenceSession("policy.onnx").run(["logits", "action"], inputs)
    assert action[0] == policy.act(observation)
    np.testing.assert_allclose(q[0], policy.logits, atol=1e-5)


def test_evaluation_is_nearly_greedy_and_not_a_softmax_of_the_values():
    impala.train(algorithm="dqn", env="CartPole-v1", total_steps=1)
    policy = impala.load_policy("checkpoint.pt")
    actions = [policy.act(np.ones(4, np.float32)) for _ in range(300)]
    assert actions.count(int(torch.tensor(policy.logits).argmax())) >= 297


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["dqn_original", "ape_x_paper", "r2d2_paper", "es_original"])
def test_the_published_presets_start(preset):
    smaller = (
        {"virtual_batch_norm": 2, "max_episode_length": 2}
        if "es_" in preset
        else {"replaysize": 10_000}
    )
    result = impala.train(config=preset, actors=0, total_steps=1, **smaller)
    assert result.step > 0 and preset.startswith(load()["algorithm"])


def test_r2d2s_preset_has_the_papers_protocol():
    settings = settings_for("r2d2_paper")
    assert settings.env.full_action_space and not settings.env.terminal_on_life_loss
    assert settings.agent.sums_steps


def test_a_summed_sequence_loss_is_the_mean_times_the_steps():
    losses = []
    for summed in (False, True):
        parts = Parts(
            algorithm="r2d2", env="MountainCar-v0", length=5, warmup_steps=0,
            sum_sequence_loss=summed,
        )  # fmt: skip
        while not parts.learner.ready():
            parts.learner.add(parts.chunk())
        losses.append(parts.learner.update(0)["value_loss"])
    assert losses[1] == pytest.approx(5 * losses[0])
