"""IMPALA's learner: users' losses and optimisers, its metrics, its sizes and several tasks."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import impala
from awkward_envs import Cue
from helpers import Parts, assert_same_tensors, load, read_metrics, settings_for
from impala.agents.impala.loss import impala_loss, loss_metrics
from impala.agents.impala.prediction import Prediction
from impala.networks.encoder import _shifted
from impala.networks.normalizers import ValueHead

SMALL = {"env": "CartPole-v1", "actors": 0, "device": "cpu", "total_steps": 512}


class PullsToThree(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def forward(self, terms):
        terms.log("pulled", self.value)
        return terms.total + (self.value - 3) ** 2


@pytest.mark.slow
def test_a_loss_that_returns_the_total_changes_nothing():
    impala.train(**SMALL, deterministic=True, run_dir="usual")
    impala.train(**SMALL, deterministic=True, run_dir="own", loss=lambda terms: terms.total)
    assert_same_tensors(*(load(f"{name}/checkpoint.pt")["network"] for name in ("own", "usual")))


def test_a_loss_modules_weights_are_trained_saved_and_resumed():
    settings = SMALL | {"loss": PullsToThree, "lr": 0.01, "lr_schedule": "constant"}
    for steps in (512, 1024):
        row = impala.train(**settings | {"total_steps": steps, "max_grad_norm": 0}).metrics
        value = load()["learner"]["loss"]["weights"]["value"]
        assert value == pytest.approx(0.01 * row["updates"], rel=0.02)  # Adam moves by lr
        assert value - 0.08 < row["pulled"] < value


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loss": lambda terms: terms.values}, "one number"),
        ({"loss": lambda terms: None}, "NoneType"),
        ({"loss": lambda terms: terms.total.detach()}, "gradient"),
        ({"loss": lambda: 0}, "one argument"),
        ({"loss": "os:system"}, "your own function"),
        ({"loss": "nowhere:loss"}, "nowhere"),
        ({"optimizer": "torch.nn:Linear"}, "Optimizer"),
        ({"optimizer": "torch.optim:LBFGS"}, "closure"),
        ({"optimizer": "torch.optim:SGD", "optimizer_kwargs": {"betas": 1}}, "betas"),
        ({"optimizer": "torch.optim:SGD", "optimizer_kwargs": {"lr": 1}}, "--lr"),
        ({"optimizer_kwargs": {"momentum": 0.9}}, "module:Class"),
        ({"random_shift": 2}, "image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_of_the_wrong_shape_is_refused(settings, cause):
    with pytest.raises(impala.InputError, match=cause):
        impala.train(**SMALL, **settings)


@pytest.mark.slow
def test_torchs_adam_steps_as_the_built_in_one_and_resumes():
    own = {"optimizer": torch.optim.Adam, "optimizer_kwargs": {"eps": 1e-4}}
    for name, settings in (("own", own), ("built_in", {"optimizer": "adam"})):
        impala.train(**SMALL, **settings, deterministic=True, run_dir=name)
        impala.train(total_steps=1024, run_dir=name)
    networks = (load(f"{name}/checkpoint.pt")["network"] for name in ("own", "built_in"))
    torch.testing.assert_close(*networks, atol=1e-4, rtol=1e-3)


def test_a_q_learner_takes_an_optimiser_too():
    settings = {"optimizer": "torch.optim:SGD", "optimizer_kwargs": {"momentum": 0.5}}
    impala.train(**SMALL, algorithm="ape_x", warmup_steps=200, **settings)
    (state,) = load()["learner"]["optimizer"]
    assert state["param_groups"][0]["momentum"] == 0.5 and state["state"]


@pytest.mark.slow
def test_the_curiosity_example_learns_its_predictor_and_resumes():
    settings = SMALL | {"loss": "examples.curiosity:Curiosity", "callback_steps": 1024}
    impala.train(**settings | {"total_steps": 4096}, logdir="logs")
    target = load()["learner"]["loss"]["weights"]["target.1.weight"]
    impala.train(actors=0, total_steps=8192)
    assert load()["learner"]["loss"]["weights"]["target.1.weight"].equal(target)
    surprises = [row["surprise"] for row in read_metrics("logs", "surprise")]
    assert max(surprises[-3:]) < surprises[0] / 3


def test_the_metrics_have_their_textbook_values():
    parts = Parts(env="CartPole-v1")
    batch, config = parts.chunk().arrays, parts.settings.agent
    ratios = torch.tensor([1.0, 2.0, 1.1, 0.5]).repeat(16, 2)
    batch["log_prob"] -= ratios.log()
    terms = impala_loss(parts.network, batch, config)
    metrics = loss_metrics(torch.stack(terms.per_step()).flatten(1).numpy(), config)
    assert metrics["clip_fraction"] == 0.5
    assert metrics["approx_kl"] == pytest.approx(float((ratios - 1 - ratios.log()).mean()), 1e-4)
    explained = 1 - (terms.vs - terms.values.detach()).var() / terms.vs.var()
    assert metrics["explained_variance"] == pytest.approx(float(explained), abs=1e-4)
    total = metrics["policy_loss"] + 0.5 * metrics["baseline_loss"] - 0.0015 * metrics["entropy"]
    assert total * 128 == pytest.approx(terms.total.item(), rel=1e-4)


def test_prediction_does_not_reach_into_the_next_episode():
    parts = Parts(env="CartPole-v1")
    batch, prediction = parts.chunk().arrays, Prediction(parts.network)
    batch["first"][:], batch["first"][8] = False, True
    terms = impala_loss(parts.network, batch, parts.settings.agent)

    def pull_on_the_first_episode():
        return torch.autograd.grad(prediction(terms), terms.features)[0][:8]

    before = pull_on_the_first_episode()
    batch["reward"][8:] = -1
    assert pull_on_the_first_episode().equal(before)
    batch["reward"][7] = -1
    assert not pull_on_the_first_episode().equal(before)


def test_a_shift_moves_the_image_that_the_torso_sees():
    encoder = Parts(env="toy_envs:Catch-v0", network="mlp").network.encoder
    (part,) = encoder.parts
    images = torch.zeros(1, *part.shape)
    channels, *_ = part.image_shape
    planes = images.view(1, channels, *part.image_shape[1:]) if part.channels_first else images
    axis = 2 if part.channels_first else 1
    planes.select(axis, 2).select(axis, 2).fill_(1)
    moved = images.roll((-1, 1), (axis, axis + 1))
    shifted = encoder.plain({part.name: images}, shifts=torch.tensor([[1], [-1]]))
    assert shifted.equal(encoder({part.name: moved})) and not shifted.equal(
        encoder({part.name: images})
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(5, 4, 9, 6), (7, 1, 2, 11), (1, 3, 1, 1)])
def test_each_shifted_image_is_a_crop_of_its_own_padded_image(shape, layout):
    random = torch.Generator().manual_seed(0)
    images = torch.rand(shape, generator=random).contiguous(memory_format=layout)
    shifts = torch.randint(-3, 4, (2, len(images)), generator=random)
    padded = np.pad(images.numpy(), ((0, 0), (0, 0), (3, 3), (3, 3)), mode="edge")
    crops = [
        image[:, top : top + shape[2], left : left + shape[3]]
        for image, (top, left) in zip(padded, (shifts.T + 3).tolist(), strict=True)
    ]
    np.testing.assert_array_equal(_shifted(images, shifts), crops)


@pytest.mark.slow
def test_the_efficient_preset_resumes_exactly():
    settings = {"game_name": "pong", "config": "efficient", "deterministic": True, "actors": 0}
    settings |= {"envs_per_actor": 2, "batch_size": 2, "length": 4, "replay_batches": 4}
    impala.train(**settings, total_steps=32, save_path="unbroken.pt")
    impala.train(**settings, total_steps=16)
    assert impala.train(**settings, total_steps=32).metrics["prediction_loss"] > 0
    assert_same_tensors(load()["network"], load("unbroken.pt")["network"])


@pytest.mark.slow
def test_a_bandit_whose_gradients_die_is_solved():
    assert impala.train(env="awkward_envs:Bandit()", actors=0, total_steps=30_000).score == 1


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["impala", "ape_x", "r2d2"])
def test_a_run_from_two_cores_gets_a_larger_batch_on_sixteen(algorithm, capsys):
    game = {"algorithm": algorithm, "game_name": "pong", "device": "cpu", "actors": 0}
    game["torso"] = "toy_envs:TinyTorso"  # eight threads on two cores build a large one slowly
    sizes = []
    for threads in (1, 8):
        impala.train(**game, envs_per_actor=1, learner_threads=threads, max_seconds=1e-6)
        sizes.append(load()["config"]["batch_size"])
    assert sizes[1] == 2 * sizes[0] and "batch_size" in capsys.readouterr().err


def test_many_environments_do_not_thin_out_the_updates():
    few, many = (settings_for(actors=2, envs_per_actor=n, device="cpu").agent for n in (8, 60))
    assert vars(few) | {"replay_ratio": 2, "resume_warmup": 120_000} == vars(many)


@pytest.mark.parametrize(
    ("settings", "ratio"),
    [
        ({"actors": 4}, 1),
        ({"actors": 5}, 2),
        ({"actors": 8, "learner_threads": 8}, 1),
        ({"actors": 0, "envs_per_actor": 33}, 2),
        ({"actors": 15, "env": "CartPole-v1"}, 1),
    ],
)
def test_images_from_many_environments_are_replayed_more(settings, ratio):
    sizes = {"device": "cpu", "learner_threads": 1} | settings
    assert settings_for(**sizes).agent.replay_ratio == ratio


class Paid(Cue):
    """Cues of its own, so that neither task teaches the other."""

    observation_space = gym.spaces.Box(0, 1, (6,), np.float32)

    def picture(self):
        return np.eye(6, dtype=np.float32)[self.cue + 3 * (self.pay > 1)]


gym.register("Poor-v0", Paid, kwargs={"pay": 0.1})
gym.register("Rich-v0", Paid, kwargs={"pay": 10_000})


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_rewards_that_differ_100_000_fold_need_statistics_for_each_task(shared, monkeypatch):
    if shared:
        update = ValueHead.update

        def pooled(head, targets, task):
            both = torch.arange(2).repeat_interleave(task.numel())[None]
            update(head, targets.repeat(1, 2), both)

        monkeypatch.setattr(ValueHead, "update", pooled)
    impala.train(env="Poor-v0,Rich-v0", actors=0, total_steps=20_000, logdir="logs")
    rows = read_metrics("logs", "episode_return")[-200:]
    poor, rich = (
        np.mean([row["episode_return"] for row in rows if row["task"] == task])
        for task in ("Poor-v0", "Rich-v0")
    )
    assert rich > 95_000
    assert poor < 0.6 if shared else poor > 0.95
