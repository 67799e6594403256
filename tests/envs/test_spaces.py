"""Every kind of space trains, acts within its space, and exports to ONNX."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import impala
from helpers import exhaustive, load
from impala.envs.spaces import describe
from toy_envs import AnySpaces

TWO = spaces.Discrete(2)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


CASES = {
    "matrix": (spaces.Box(-np.inf, np.inf, (2, 3), np.float64), spaces.Discrete(3, start=-1)),
    "scalars": (spaces.Box(0, 1, ()), spaces.Box(-2, 5, ())),
    "discrete": (spaces.Discrete(5, start=10), spaces.MultiBinary((2, 2))),
    "multi": (
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
        spaces.MultiDiscrete([[2], [3]], np.int8, start=[[5], [-1]]),
    ),
    "binary": (spaces.MultiBinary((2, 3)), spaces.Box(-2, 2, (2,), np.int32)),
    "channels first": (
        image(3, 40, 50),
        spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 3])),
    ),
    "tiny image": (image(7, 7, 3), spaces.Box(-np.inf, np.inf, (2, 2), np.float64)),
    "large grey": (image(150, 300), spaces.Discrete(1)),
    "colour stack": (spaces.Box(0, 1, (2, 12, 12, 3)), TWO),
    "dict action": (
        TWO,
        spaces.Dict(
            push=spaces.Box(-2, 5, (2,)),
            more=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, ()), TWO]),
        ),
    ),
    "tuple action": (TWO, spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(3)])),
    "nested": (
        spaces.Dict(
            eye=image(10, 9, 1), body=spaces.Tuple([TWO, spaces.Box(-1, 1, (2,), np.float16)])
        ),
        TWO,
    ),
}


def leaves(action):
    if isinstance(action, dict | tuple):
        children = action.values() if isinstance(action, dict) else action
        return [leaf for child in children for leaf in leaves(child)]
    return [action]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "lstm"),
    [(case, False) for case in CASES if case not in ("multi", "dict action", "nested")]
    + [(case, True) for case in ("multi", "dict action", "nested")]
    + [exhaustive("channels first", True)],
)
def test_trains_acts_and_exports(cli, case, lstm):
    def make():
        return AnySpaces(*CASES[case])

    result = impala.train(env=make, lstm=lstm, actors=0, envs_per_actor=2, length=4, total_steps=64)
    assert result.metrics["updates"] > 0
    assert cli("export", "--out", "policy.onnx")[0] == 0
    policy = impala.load_policy("checkpoint.pt", env=make, greedy=True)
    session, env = onnxruntime.InferenceSession("policy.onnx"), policy.make_env()
    observation, _ = env.reset(seed=0)
    for _ in range(3):
        inputs = {p.name: np.array([p.pick(observation)], p.dtype) for p in policy.spec.parts}
        if lstm:
            inputs["last_action"] = np.zeros_like(policy.network.blank_inputs(1)["last_action"])
            inputs |= {"last_reward": np.zeros(1, "f"), "state": np.zeros((1, 512), "f")}
        policy.reset()
        action = policy.act(observation)
        logits, *actions = session.run(None, inputs)
        np.testing.assert_allclose(logits[0], policy.logits, atol=1e-4)
        for theirs, ours in zip(actions[: len(actions) - lstm], leaves(action), strict=True):
            np.testing.assert_allclose(theirs[0], ours, atol=1e-4)
        observation, *_ = env.step(action)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((84, 84, 4), (4, 84, 84)),
        ((3, 64, 48), (3, 64, 48)),
        ((7, 7, 3), (3, 7, 7)),
        ((30, 20), (1, 30, 20)),
    ],
)
def test_the_channel_order_is_recognised(shape, expected):
    assert describe(image(*shape), TWO, ()).parts[0].image_shape == expected


@given(st.floats(-1e4, 1e4, width=32), st.floats(0.125, 1e4, width=32), st.floats(-50, 50))
def test_continuous_actions_span_their_bounds_and_stay_inside(low, width, sample):
    space = spaces.Box(low, low + width, (1,))
    bottom, top, other = describe(TWO, space, ()).actions.for_env(np.array([[-1], [1], [sample]]))
    np.testing.assert_allclose([bottom, top], [space.low, space.high], atol=1e-3)
    assert other in space


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Dict(a=spaces.Tuple([TWO, spaces.Sequence(TWO)])), TWO, "--drop_observations a.1"),
        (spaces.Text(3), TWO, "Text space"),
        (TWO, spaces.Dict(a=spaces.Text(3)), "action space is a Text"),
    ],
)
def test_other_spaces_are_refused_by_name(observations, actions, message):
    with pytest.raises(impala.InputError, match=message):
        impala.train(env=lambda: AnySpaces(observations, actions))


@pytest.mark.slow
def test_a_choice_and_a_number_are_learned_together():
    impala.train(env="toy_envs:Shop-v0", actors=0, total_steps=20_000)
    policy = impala.load_policy("checkpoint.pt", greedy=True)
    for cue in range(3):
        action = policy.act(cue)
        assert action["item"] == cue and abs(action["price"][0] - (cue - 1) / 2) < 0.2


def test_only_a_bounded_box_is_an_image():
    prices = spaces.Box(-np.inf, np.inf, (24, 20))
    assert describe(prices, TWO, ()).parts[0].kind == "vector"
    assert describe(spaces.Box(0, 1, (24, 20)), TWO, ()).parts[0].kind == "image"


@pytest.mark.slow
def test_a_table_of_prices_is_learned():
    result = impala.train(
        env="awkward_envs:PriceWindow()", actors=0, total_steps=20_000, target_score=9.55
    )
    assert result.score > 9.5


@pytest.mark.slow
def test_a_checkpoint_from_when_any_box_was_an_image_keeps_its_network(cli):
    flags = ["--env", "awkward_envs:PriceWindow()", "--actors", 0]
    assert cli(*flags, "--unbounded_images", "--total_steps", 1)[0] == 0
    saved = load()
    assert saved["env_spec"]["parts"][0]["kind"] == "image"
    del saved["config"]["unbounded_images"]
    torch.save({key: x for key, x in saved.items() if key != "checksum"}, "checkpoint.pt")
    assert cli(*flags, "--total_steps", 600)[0] == 0
    assert load()["env_spec"] == saved["env_spec"] and load()["step"] >= 600
    assert cli("eval", "--episodes", 1)[0] == 0


def test_a_dropped_part_stays_dropped_in_evaluation(cli):
    impala.train(
        env="toy_envs:WithText-v0", drop_observations=["mission"], actors=0, total_steps=128
    )
    assert cli("eval", "--episodes", 1)[0] == 0
