"""Wrong input: status 2, a line that names the cause, and no file touched."""

import os
import pickle
import shlex
import signal
from pathlib import Path

import pytest
import torch

import impala
from helpers import load, snapshot


@pytest.fixture
def refused(cli):
    def check(command, *causes):
        before = snapshot()
        status, _, message = cli(*shlex.split(command))
        assert status == 2 and len(message.splitlines()) <= 2, message
        assert all(cause in message for cause in causes), message
        assert snapshot() == before

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--game_name brekout", "did you mean breakout?"),
        ("--game_name ../pong/x", "unknown game"),
        ("--game_name combat", "does not support"),
        ("--env ALE/Joust-v5", "does not support"),
        ("--env CartPol-v1", "did you mean CartPole-v1?"),
        ("--env CartPole-v9", "unknown environment"),
        ("--env no_such_module:X-v0", "cannot import module 'no_such_module'"),
        ("--env 'os:getcwd()'", "nor your own function"),
        ("--env CartPole-v1 --game_name pong", "give one"),
        ("--env CartPole-v1 --env_kwargs '{colour: 1}'", "colour"),
        ("--env CartPole-v1 --env_kwargs 3", "must be a mapping"),
        ("--env toy_envs:WithText-v0", "--drop_observations mission"),
        ("--env toy_envs:WithText-v0 --drop_observations mission,misson", "did you mean mission?"),
        ("--env CartPole-v1 --network nature", "needs an image"),
        ("--env CartPole-v1 --sticky_actions 0.25", "only to Atari"),
        ("--env CartPole-v1 --torso toy_envs:TinyTorso", "fails on"),
        ("--env_kwargs '{a: 1}'", "no keyword 'a'"),
        ("--optimizer adam --decay 0.9", "only with --optimizer rmsprop"),
        ("--device cpu --compile", "only to a learner on CUDA"),
        ("--batch-sise 4", "did you mean --batch_size?"),
        ("--batch 4", "unknown flag --batch"),
        ("--lr", "expected one argument"),
        ("evl", "did you mean eval?"),
        ("--network resnt", "did you mean resnet?"),
        ("--gamma 1.5", "gamma must be at most 1"),
        ("--lr -1e-3", "lr must be at least 0"),
        ("--lr nan", "finite number"),
        ("--lr 1e999", "finite number"),
        ("--actors -1", "actors must be at least 0"),
        ("--length 2.5", "whole number"),
        ("--total_steps 1e30", "at most"),
        ("--max_seconds 0", "above 0"),
        ("--lstm maybe", "true or false"),
        ("--device cuda:99", "CUDA devices"),
        ("-d tpu", "--actor_device must be"),
        ("--save_path .", "must be a file"),
        ("--save_path ''", "must be a name or a path"),
        ("--save_path /dev/null/x.pt", "cannot be written"),
        ("--save_path same --logdir same", "must not be"),
        ("--logdir /proc/logs", "cannot be written"),
        ("--load_path missing.pt", "cannot read checkpoint"),
        ("--config papr", "did you mean paper?"),
        ("--batch_size 1e7", "MB of"),
        ("--length 1e12", "MB of"),
        ("--envs_per_actor 1e7", "MB of"),
        ("--sigma 0.1", "--sigma does not apply to impala"),
        ("--lstm_units 8", "only with --lstm"),
        ("-e CartPole-v1 --mlp_units 8,x", "finite number"),
        ("-a dqn --entropy_cost 0.1", "does not apply to dqn"),
        ("-a dqn --actors 2", "always 0"),
        ("-a dqn -r localhost", "--redisserver does not apply to dqn"),
        ("-a dqn -e Pendulum-v1", "needs a Discrete action space"),
        ("-a ape_x --lstm", "always false"),
        ("-a ape_x -s 1e9", "lower --actors, --replaysize"),
        ("-a ape_x -s 10", "at least"),
        ("-a r2d2 --length 8 --overlap 8", "must be less than --length"),
        ("-a es --n 7", "must be even"),
        ("-a es --sigma 0", "above 0"),
        ("-a es --weight-decay 1.5", "at most 1"),
        ("-a es --momentum 1", "below 1"),
        ("-a es --virtual-batch-norm 1", "at least 2"),
        ("-a es --image-dim 4", "at least 16"),
        ("-a es --a3c-net --network nature", "contradict"),
        ("-a es --restore", "no checkpoint"),
        ("-a es --restore missing.pt", "cannot read checkpoint"),
        ("-a es --test", "cannot read checkpoint"),
        ("-r localhost --ray_address local", "give one"),
        ("-r localhost --deterministic", "only on one machine"),
        ("-r localhost:port", "must be HOST[:PORT]"),
        ("-r http://localhost", "must be HOST[:PORT]"),
        ("--ray_address local --actors 0", "needs --actors"),
        ("actor", "needs -r"),
        ("eval", "cannot read checkpoint"),
        ("eval --episodes 0", "at least 1"),
        ("eval --lr 1", "unknown flag --lr"),
        ("export --out checkpoint.pt", "must end in .onnx"),
        ("plot nowhere", "no metrics.jsonl"),
        ("bench --game_name pog", "did you mean pong?"),
    ],
)
def test_flags(refused, command, cause):
    refused(command, cause)


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


def flip_a_bit(data):
    middle = data.index(load()["network"]["policy.weight"].numpy().tobytes())
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(flip_a_bit(path.read_bytes())), "damaged"),
        (lambda path: path.write_bytes(pickle.dumps(Exploit())), "not a checkpoint"),
        (lambda path: torch.save(load() | {"step": Exploit()}, path), "not a checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a checkpoint"),
        (lambda path: torch.save(load() | {"format_version": 99}, path), "newer release"),
        (lambda path: torch.save(load() | {"network": {}}, path), "does not fit"),
        (lambda path: torch.save(load() | {"config": {}}, path), "checkpoint"),
    ],
)
def test_checkpoints(refused, spoil, cause):
    impala.train(env="CartPole-v1", actors=0, total_steps=128)
    spoil(Path("checkpoint.pt"))
    refused("--env CartPole-v1", cause)
    refused("eval", cause)


@pytest.mark.slow
def test_another_runs_files_are_never_overwritten(refused):
    impala.train(game_name="pong", actors=0, envs_per_actor=1, total_steps=1, logdir="logs")
    impala.train(env="CartPole-v1", actors=0, total_steps=1, save_path="other.pt")
    refused("--game_name breakout", "pong, not breakout", "--save_path")
    refused("--env CartPole-v1", "pong, not CartPole-v1")
    refused("--lstm", "lstm False, not True")
    refused("--network nature", "smooth, not nature")
    refused("--load_path other.pt", "holds another run")
    refused("--save_path new.pt --logdir logs", "logs of another run")


def test_python_keywords_get_the_same_errors():
    with pytest.raises(impala.InputError, match="did you mean total_steps"):
        impala.train(total_step=5)
    with pytest.raises(impala.InputError, match="plain data"):
        impala.train(env="CartPole-v1", env_kwargs={"a": object()})
    with pytest.raises(impala.InputError, match="cannot store"):
        impala.train(env="CartPole-v1", env_kwargs={"max_episode_steps": signal.SIGTERM}, actors=0)
    assert not snapshot()
