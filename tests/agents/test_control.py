"""Continuous control: which runs get its defaults, and what its network and its penalty do."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import impala
from helpers import Parts, load, settings_for
from impala.agents.impala.loss import impala_loss
from toy_envs import AnySpaces

VECTOR, IMAGE = spaces.Box(0, 1, (3,)), spaces.Box(0, 255, (40, 40, 1), np.uint8)
REALS, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
BOTH = spaces.Tuple([CHOICE, REALS])


def env_of(observations, actions):
    return lambda: AnySpaces(observations, actions)


@pytest.mark.parametrize(
    ("observations", "actions", "is_control"),
    [(VECTOR, REALS, True), (VECTOR, BOTH, True), (VECTOR, CHOICE, False), (IMAGE, REALS, False)],
)
def test_the_defaults_follow_from_the_spaces(observations, actions, is_control):
    settings = settings_for(env=env_of(observations, actions))
    assert settings.network.mlp_layer_norm == settings.agent.separate_value == is_control
    assert (settings.agent.entropy_cost == 0) == is_control


def test_flags_presets_and_other_algorithms_keep_their_own_values():
    assert settings_for(env="Pendulum-v1", length=5).agent.length == 5
    assert not settings_for(env="Pendulum-v1", lstm=True).agent.separate_value
    assert not settings_for(env="Pendulum-v1", algorithm="es").network.mlp_layer_norm
    on_reals, on_choices = (settings_for("paper", env=x) for x in ("Pendulum-v1", "CartPole-v1"))
    for name, value in vars(on_choices.agent).items():
        assert getattr(on_reals.agent, name) == value or name == "replay_batches"


def test_a_checkpoint_from_before_these_settings_resumes_with_its_own_network():
    plain = {"separate_value": False, "mlp_layer_norm": False, "bound_cost": 0.0}
    impala.train(env="Pendulum-v1", actors=0, total_steps=8, mlp_activation="tanh", **plain)
    old = load()
    sizes = {"lr": 7e-4, "batch_size": 8, "replay_ratio": 1}
    old["config"] |= sizes
    old["config"] = {name: x for name, x in old["config"].items() if name not in plain}
    old["given"] = [name for name in old["given"] if name not in plain]
    torch.save(old, "checkpoint.pt")
    assert impala.train(env="Pendulum-v1", actors=0, total_steps=old["step"] + 8).step > old["step"]
    assert load()["config"].items() >= (plain | sizes | {"mlp_activation": "tanh"}).items()


def test_a_checkpoint_with_the_released_defaults_keeps_them():
    released = {"rho_bar": 2, "c_bar": 2, "vtrace_lambda": 0.95}
    released |= {"bound_cost": 0.1, "normalize_advantages": True}
    released |= {"lr": 1e-3, "lr_decay_steps": 100_000, "max_grad_norm": 0}
    step = impala.train(env="Pendulum-v1", actors=0, total_steps=8).step
    old = load()
    old["config"] |= released
    del old["config"]["lr_floor"]
    torch.save(old, "checkpoint.pt")
    assert impala.train(env="Pendulum-v1", actors=0, total_steps=step + 8).step > step
    assert load()["config"].items() >= (released | {"lr_floor": 0.25}).items()


@pytest.mark.parametrize("schedule", ["inverse_sqrt", "linear", "constant"])
def test_the_batch_follows_the_machine_on_resuming_with_any_schedule(schedule):
    step = impala.train(env="Pendulum-v1", actors=0, total_steps=8, lr_schedule=schedule).step
    assert load()["config"]["batch_size"] == 4
    impala.train(env="Pendulum-v1", actors=0, total_steps=step + 8, learner_threads=5)
    assert load()["config"]["batch_size"] == 8


def test_value_targets_stay_possible_when_replay_has_made_every_action_likelier():
    parts = Parts(env="Pendulum-v1")
    with torch.no_grad():
        parts.network.value.linear.weight.zero_()
    batch, config = parts.chunk().arrays, parts.settings.agent
    batch["log_prob"] -= 0.5
    batch["reward"].fill_(1)
    targets = impala_loss(parts.network, batch, config).value_targets
    whole_return = sum(config.gamma**t for t in range(config.length))
    assert targets.max().item() == pytest.approx(whole_return, rel=1e-4)


def test_a_separate_value_shares_no_weight_with_the_policy():
    parts = Parts(env="Pendulum-v1")
    terms = impala_loss(parts.network, parts.chunk().arrays, parts.settings.agent)
    weights = list(parts.network.parameters())
    moved = []
    for output in (terms.logits, terms.values):
        gradients = torch.autograd.grad(output.sum(), weights, retain_graph=True, allow_unused=True)
        moved.append([x is not None and bool(x.any()) for x in gradients])
    assert all(by_policy != by_value for by_policy, by_value in zip(*moved, strict=True))


@pytest.mark.parametrize("keywords", [{"lstm": True}, {"env": env_of(IMAGE, REALS)}])
def test_a_separate_value_is_refused_where_there_is_no_plain_mlp(keywords):
    with pytest.raises(impala.InputError, match="--separate_value applies only"):
        Parts(**{"env": "Pendulum-v1", "separate_value": True} | keywords)


@pytest.mark.parametrize("actions", [REALS, BOTH])
@pytest.mark.parametrize(("means", "squares"), [([0.9, -1], 0), ([3, -1.5], 4.25)])
def test_only_a_mean_beyond_its_bounds_is_penalised(actions, means, squares):
    parts = Parts(env=env_of(VECTOR, actions), bound_cost=0.5, length=2, envs_per_actor=3)
    with torch.no_grad():
        parts.network.policy.weight.zero_()
        parts.network.policy.bias.fill_(7)[-2:] = torch.tensor(means)
    batch, free = parts.chunk().arrays, settings_for(env="Pendulum-v1", bound_cost=0).agent
    totals = [impala_loss(parts.network, batch, x).total for x in (parts.settings.agent, free)]
    assert (totals[0] - totals[1]).item() == pytest.approx(0.5 * squares * 6, abs=1e-4)
