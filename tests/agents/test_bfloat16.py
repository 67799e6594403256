"""The learner in bfloat16 on a CPU. Where a CPU lacks the instructions, PyTorch emulates them."""

import pytest
import torch

import impala
from helpers import Parts, assert_same_tensors, load, settings_for

PONG = {"game_name": "pong", "envs_per_actor": 2, "batch_size": 2, "length": 4, "device": "cpu"}
EXACT = PONG | {"network": "slim", "actors": 0, "deterministic": True}


@pytest.fixture(autouse=True)
def instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


def first_updates(settings):
    """The metrics in float32 and with `--bf16`, from the same weights and unrolls."""
    both = [Parts(**settings, bf16=bf16) for bf16 in (False, True)]
    chunk = both[0].chunk()
    for parts in both:
        parts.learner.add(chunk)
    return [parts.learner.update(0) for parts in both]


@pytest.mark.parametrize(
    "settings",
    [{"config": "efficient", "replay_batches": 4}, {"network": "nature"}, {"lstm": True}],
    ids=["efficient", "skipping pixels", "lstm"],
)
def test_an_update_differs_from_float32_only_by_rounding(settings):
    full, half = first_updates(PONG | settings)
    assert half["grad_norm"] != full["grad_norm"]
    assert half["grad_norm"] == pytest.approx(full["grad_norm"], rel=0.2)
    assert half["value"] == pytest.approx(full["value"], abs=0.01)
    assert half["abs_log_rho"] == pytest.approx(full["abs_log_rho"], abs=1e-3)


def test_a_cpu_without_the_instructions_stays_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    full, half = first_updates(PONG | {"network": "slim"})
    assert half == full


@pytest.mark.parametrize(
    ("preset", "expected"), [(None, False), ("paper", False), ("efficient", True)]
)
def test_on_a_cpu_it_is_the_default_for_the_efficient_preset(preset, expected):
    assert settings_for(preset, **PONG).plain_values()["bf16"] is expected


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False], ids=["asked for", "older checkpoint"])
def test_an_exact_run_in_float32_resumes_in_float32(recorded):
    impala.train(**EXACT, bf16=False, total_steps=32, save_path="unbroken.pt")
    impala.train(**EXACT, bf16=False, total_steps=16)
    if not recorded:
        checkpoint = load()
        del checkpoint["config"]["bf16"]
        checkpoint["unset"].append("bf16")
        torch.save(checkpoint, "checkpoint.pt")
    impala.train(device="cpu", total_steps=32)
    assert_same_tensors(load()["network"], load("unbroken.pt")["network"])
