import io
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import impala
from helpers import ENVIRON, Parts, exhaustive, load, read_metrics, read_tensorboard, settings_for
from impala.experiment.job import Job
from impala.tools import bench


def train_briefly(**settings):
    return impala.train(**{"actors": 0, "envs_per_actor": 4, "total_steps": 640} | settings)


@pytest.mark.slow
def test_eval_prints_one_json_object_and_repeats_with_its_seed(program, cli):
    train_briefly(game_name="breakout")
    result = json.loads(program("eval", "--json", episodes=4, seed=5).finish().stdout)
    assert len(result["returns"]) == 4 and result["mean"] == statistics.fmean(result["returns"])
    assert result["std"] == pytest.approx(np.std(result["returns"]))
    assert result["human_normalized"] == pytest.approx((result["mean"] - 1.7) / (30.5 - 1.7))
    assert json.loads(cli("eval", "--json", "--episodes", 4, "--seed", 5)[1]) == result
    assert json.loads(cli("eval", "--json", "--episodes", 4, "--seed", 6)[1]) != result


@pytest.mark.slow
def test_a_new_process_gets_the_learners_logits_from_the_checkpoint_alone(monkeypatch):
    built, build = [], Job.build_learner
    monkeypatch.setattr(
        Job, "build_learner", lambda *args, **more: built.append(build(*args, **more)) or built[-1]
    )
    train_briefly(game_name="pong", device="cpu")
    observation = Parts(game_name="pong").chunk().arrays["observation"][-1, :1]
    np.save("observation.npy", observation[0])
    script = (
        "import impala, numpy; policy = impala.load_policy('checkpoint.pt');"
        "policy.act(numpy.load('observation.npy')); print(policy.logits.tolist())"
    )
    logits = json.loads(subprocess.check_output([sys.executable, "-c", script], env=ENVIRON))
    learners = built[0].acting_network
    expected = learners.logits(learners.encoder({"observation": observation}))[0].detach()
    assert learners.encoder.inputs[0].normalizer.mean.any()
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.slow
def test_a_breakout_policy_that_never_fires_stops_at_the_frame_cap(cli):
    train_briefly(game_name="breakout", torso="toy_envs:TinyTorso", total_steps=1)
    checkpoint = load()
    assert checkpoint["config"]["atari_max_frames"] == 108_000
    checkpoint["config"]["atari_max_frames"] = 4000
    checkpoint["network"]["policy.bias"][0] = 100
    torch.save(checkpoint, "checkpoint.pt")
    result = json.loads(cli("eval", "--episodes", 1, "--json")[1])
    assert result["returns"] == [0]
    assert 992 <= result["lengths"][0] <= 1000


def test_an_environment_without_an_end_is_cut(cli):
    train_briefly(env="toy_envs:Counter-v0", env_kwargs={"length": -1})
    assert json.loads(cli("eval", "--episodes", 1, "--json", "--max_episode_steps", 50)[1])[
        "returns"
    ] == [50]


def test_video_is_colour_h264(cli):
    train_briefly(env="toy_envs:Catch-v0")
    assert cli("eval", "--episodes", 2, "--video", "films/-a b:c.mp4")[0] == 0
    reader = imageio_ffmpeg.read_frames(str(Path("films/-a b:c.mp4").resolve()))
    details, *frames = reader
    assert details["codec"] == "h264" and details["pix_fmt"].startswith("yuv420p")
    assert len(frames) == 10
    red, green, blue = np.frombuffer(frames[0], np.uint8).reshape(-1, 3).mean(0)
    assert red > green > blue


@pytest.mark.slow
def test_render_needs_a_display_and_pictures(cli, monkeypatch):
    train_briefly(env="toy_envs:Catch-v0")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    if sys.platform == "linux":
        status, _, message = cli("eval", "--render")
        assert status == 2 and "needs a display" in message
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert cli("eval", "--render", "--episodes", 1)[0] == 0
    train_briefly(env="toy_envs:Counter-v0", save_path="blind.pt")
    status, _, message = cli("eval", "--load_path", "blind.pt", "--video", "x.mp4")
    assert status == 2 and "rgb_array" in message and not list(Path().glob("*.mp4"))


@pytest.mark.slow
@pytest.mark.parametrize("lstm", [exhaustive(False), True])
def test_onnx_gives_pytorchs_logits_over_a_whole_episode(cli, lstm):
    train_briefly(game_name="space_invaders", lstm=lstm)
    assert cli("export", "--out", "policy.onnx")[0] == 0
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("policy.onnx", options)
    policy = impala.load_policy("checkpoint.pt")
    env, action, reward, state = policy.make_env(), 0, 0, np.zeros((3, 512), "f")
    (observation, _), ended, errors = env.reset(seed=0), False, []
    while not ended:
        inputs = {"observation": np.stack([observation] * 3)}
        if lstm:
            inputs["last_action"] = np.full((3, 1), action)
            inputs |= {"last_reward": np.full(3, reward, "f"), "state": state}
        logits, *_, state = session.run(None, inputs)
        action = policy.act(observation)
        errors.append(np.abs(logits - policy.logits).max())
        observation, reward, ended, _, _ = env.step(action)
    assert len(errors) > 200 and max(errors) < 1e-4


@pytest.mark.slow
def test_evaluation_during_training_logs_a_score_and_a_clip():
    impala.train(env="toy_envs:Catch-v0", actors=1, eval_every=500, total_steps=2000, logdir="logs")
    row = read_metrics(key="eval_return")[0]
    assert -1 <= row["eval_return"] <= 1 and row["eval_length"] == 4
    assert row["step"] > row["eval_step"] == 512  # the learner went on meanwhile
    events = read_tensorboard()
    assert events.Scalars("eval/return")[0].value == pytest.approx(row["eval_return"])
    clip = Image.open(io.BytesIO(events.Images("eval/game")[0].encoded_image_string))
    assert clip.n_frames == 15


@pytest.mark.slow
def test_bench_suggests_flags_that_are_accepted(cli):
    result = json.loads(cli("bench", "--game_name", "pong", "--seconds", 0.1, "--json")[1])
    assert all(result[f"{part}_fps"] > 0 for part in ("emulator", "inference", "actor", "learner"))
    words = shlex.split(result["flags"])
    assert (
        settings_for(**dict(zip(words[::2], words[1::2], strict=True))).run.actors
        == result["actors"]
    )


def test_bench_names_the_bottleneck():
    assert bench.split_cores(16, 1000, {1: 2000, 2: 4000}) == {
        "bottleneck": "learner", "actors": 5, "learner_threads": 2, "expected_fps": 4000,
    }  # fmt: skip
    assert bench.split_cores(4, 1000, {1: 50_000})["bottleneck"] == "actors"
