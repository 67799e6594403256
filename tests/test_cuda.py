import pytest
import torch

import impala
from helpers import assert_same_tensors, load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": False}, {"compile": True}, {"actor_device": "cuda"}, {"lstm": True}]
)
def test_learns_pixels_and_resumes_on_the_cpu(settings):
    result = impala.train(
        env="toy_envs:Catch-v0", device="cuda", actors=2, total_steps=40_000, **settings
    )
    assert result.score >= 0.8
    assert all(weight.device.type == "cpu" for weight in load()["network"].values())
    assert impala.train(device="cpu", actors=2, total_steps=42_000).score >= 0.6


def test_an_exact_resume():
    settings = {"game_name": "pong", "device": "cuda", "actors": 2, "deterministic": True}
    impala.train(**settings, total_steps=2048, save_path="unbroken.pt")
    impala.train(**settings, total_steps=1024)
    impala.train(**settings, total_steps=2048)
    assert_same_tensors(load()["network"], load("unbroken.pt")["network"])
