"""Several tasks: their names, their equal shares, and what each environment carries along."""

from collections import Counter as Tally
from functools import partial

import pytest
import torch

import impala
from helpers import Parts, assert_same_tensors, load, read_metrics, settings_for
from impala.agents.episodes import episodes_in
from impala.envs.build import make_env
from toy_envs import Counter, Faulty


def paying(count):
    return [partial(Counter, length=7, reward=float(task)) for task in range(count)]


@pytest.mark.parametrize(("tasks", "envs"), [(2, 4), (3, 4), (5, 2), (3, 1)])
def test_tasks_get_equal_shares_and_each_environment_goes_on_where_it_stopped(tasks, envs):
    parts = Parts(env=paying(tasks), envs_per_actor=envs, length=4, lstm=True, lstm_units=8)
    names, shares, ends = parts.network.spec.tasks, Tally(), {}
    for _ in range(3 * -(-envs // tasks) * tasks):
        chunk = parts.chunk()
        arrays = chunk.arrays
        assert (arrays["reward"] == arrays["task"]).all()
        shares.update(arrays["task"][0].tolist())
        for row in episodes_in(chunk, names).episodes.values():
            assert row["episode_return"] == 7 * names.index(row["task"])
        inputs = {name: arrays[name][:-1] for name in parts.network.input_layout()}
        _, states = parts.network.unroll(inputs, arrays["first"][:-1], arrays["state"][0])
        for column, identity in enumerate(arrays["observation"][0, :, 2].tolist()):
            carried = ("observation", "last_action", "last_reward", "first")
            if identity in ends:
                start = [arrays[name][0, column] for name in (*carried, "state")]
                torch.testing.assert_close(start, ends[identity])
            state = states[column].detach() * ~arrays["first"][-1, column]
            ends[identity] = [*(arrays[name][-1, column] for name in carried), state]
    assert len(shares) == tasks and len(set(shares.values())) == 1


@pytest.mark.parametrize(
    ("keywords", "games"),
    [
        ({"game_name": "Pong, SpaceInvaders"}, {"Pong": "pong", "SpaceInvaders": "space_invaders"}),
        ({"game_name": ["pong", "boxing"]}, {"pong": "pong", "boxing": "boxing"}),
        ({"env": "ALE/Pong-v5,ALE/Boxing"}, {"ALE/Pong-v5": "pong", "ALE/Boxing": "boxing"}),
    ],
)
def test_games_keep_their_names_and_share_all_actions(keywords, games):
    tasks = settings_for(**keywords).env.tasks
    assert {name: task.game_name for name, task in tasks.items()} == games
    assert all(task.full_action_space and task.is_atari for task in tasks.values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env CartPole-v1,Acrobot-v1", "CartPole-v1 and Acrobot-v1 have different observation"),
        ("--env ALE/Pong-v5,CartPole-v1", "ALE/Pong-v5 and CartPole-v1 differ"),
        ("--env ALE/Pong-v5,BoxingNoFrameskip-v4", "Atari protocol"),
        ("--env CartPole-v1,", "empty name"),
        ("--env toy_envs:Counter(1,2)", "Counter(1,2)"),
        ("--env atari57", "--game_name"),
        ("--game_name pong,Pong", "names pong twice"),
        ("--game_name pong,brekout", "did you mean breakout?"),
        ("--game_name pong,boxing --full_action_space false", "share all 18"),
        ("--game_name pong,skiing --pad_actions false", "share all 18"),
        ("--game_name pong,boxing -a dqn", "several tasks"),
    ],
)
def test_wrong_lists_are_refused(cli, words, message):
    status, _, error = cli(*words.split(), "--total_steps", 1)
    assert status == 2 and message in error


@pytest.mark.slow
def test_several_games_resume_exactly_and_export(cli):
    settings = {
        "game_name": "pong,breakout,boxing", "deterministic": True, "actors": 0, "lstm": True,
        "envs_per_actor": 2, "batch_size": 2, "length": 5, "torso": "toy_envs:TinyTorso",
        "lr_schedule": "constant",
    }  # fmt: skip
    impala.train(**settings, total_steps=100, run_dir="whole")
    for steps in (40, 100):
        impala.train(**settings, total_steps=steps)
    assert_same_tensors(load()["network"], load("whole/checkpoint.pt")["network"])
    assert cli("export")[0] == 0


@pytest.mark.slow
def test_a_slow_task_gets_the_same_share_in_an_actor_process():
    tasks = [Counter, partial(Faulty, "slow", seconds=0.001), partial(Counter, reward=2.0)]
    impala.train(env=tasks, actors=1, envs_per_actor=2, length=6, total_steps=720, logdir="logs")
    shares = Tally(row["task"] for row in read_metrics(key="episode_return"))
    assert len(shares) == 3 and max(shares.values()) - min(shares.values()) <= 2


@pytest.mark.parametrize(
    ("games", "popart"), [("pong", False), ("pong,boxing", True), ("atari57", True)]
)
def test_several_games_get_popart_by_default(games, popart):
    assert settings_for(game_name=games).agent.normalize_values is popart


@pytest.mark.parametrize(
    ("games", "threads", "sizes"),
    [
        ("pong", 1, (8, 7e-4, 100_000, 128)),
        ("pong,boxing", 1, (16, 9.9e-4, 200_000, 128)),
        ("atari57", 1, (24, 1.21e-3, 300_000, 128)),
        ("pong,boxing", 16, (32, 1.4e-3, 200_000, 128)),
    ],
)
def test_sizes_grow_with_up_to_three_games(games, threads, sizes):
    agent = settings_for(game_name=games, learner_threads=threads, device="cpu").agent
    assert (agent.batch_size, agent.lr, agent.lr_decay_steps, agent.replay_batches) == sizes


FEW_ENVS = {"actors": 0, "envs_per_actor": 2}


def logits_on_pong(path):
    policy = impala.load_policy(path)
    policy.act(policy.make_env().reset(seed=0)[0])
    return torch.tensor(policy.logits)


@pytest.mark.slow
def test_one_game_starts_with_the_policy_of_an_agent_that_kept_the_backgrounds():
    impala.train(game_name="pong,boxing", **FEW_ENVS, total_steps=512, run_dir="both")
    assert load("both/checkpoint.pt")["config"]["keep_background"]
    impala.train(
        game_name="pong", full_action_space=True, init_from="both/checkpoint.pt", lr=0, **FEW_ENVS,
        total_steps=1,
    )  # fmt: skip
    torch.testing.assert_close(*map(logits_on_pong, ("checkpoint.pt", "both/checkpoint.pt")))


@pytest.mark.slow
def test_a_checkpoint_from_before_the_kept_backgrounds_goes_on_without_them():
    impala.train(game_name="pong,boxing", keep_background=False, **FEW_ENVS, total_steps=256)
    saved, before = load(), logits_on_pong("checkpoint.pt")
    del saved["config"]["keep_background"]
    torch.save({key: x for key, x in saved.items() if key != "checksum"}, "checkpoint.pt")
    assert torch.equal(logits_on_pong("checkpoint.pt"), before)
    impala.train(game_name="pong,boxing", **FEW_ENVS, total_steps=300)
    assert load()["config"]["keep_background"] is False


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_of_the_57_games_takes_all_18_actions():
    tasks = settings_for(game_name="atari57").env.tasks
    assert len(tasks) == 57
    for name, config in tasks.items():
        env = make_env(config)
        assert env.action_space.n == 18, name
        env.reset(seed=0)
        assert all(env.step(action)[0] in env.observation_space for action in range(18)), name


@pytest.mark.slow
def test_a_game_that_forbids_the_button_trains_beside_others_and_is_evaluated_alone(cli):
    assert cli("--game_name", "skiing,pong", "--actors", 0, "--total_steps", 256)[0] == 0
    policy = impala.load_policy("checkpoint.pt", game_name="skiing")
    assert policy.play(policy.make_env(), 0, max_steps=50)[1] == 50
    assert policy.logits.shape == (18,)


@pytest.mark.slow
def test_a_checkpoint_from_before_the_padding_keeps_its_nine_actions(cli):
    flags = ["--game_name", "skiing", "--full_action_space", "--actors", 0]
    assert cli(*flags, "--pad_actions", "false", "--total_steps", 1)[0] == 0
    saved = load()
    del saved["config"]["pad_actions"]
    torch.save({key: x for key, x in saved.items() if key != "checksum"}, "checkpoint.pt")
    assert cli(*flags, "--total_steps", 300)[0] == 0
    assert load()["step"] >= 300
    assert impala.load_policy("checkpoint.pt").make_env().action_space.n == 9
