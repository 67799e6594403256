"""Evaluation during training, in a process of its own that the learner never waits for."""

import io
import statistics
import time
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium as gym
from PIL import Image
from torch import nn

from impala.console import say
from impala.errors import one_line
from impala.machine import compute_settings
from impala.runtime import processes
from impala.runtime.checkpoint import from_bytes, to_bytes
from impala.runtime.greedy_evaluation import GreedyEvaluation
from impala.runtime.job import Job
from impala.runtime.logs import Logs
from impala.runtime.metrics import Metrics
from impala.runtime.policy import Policy
from impala.runtime.signals import StopSignal
from impala.transport.shared_file import SharedFile

_CLIP_FRAMES = 300
_CLIP_SIDE = 256
_WAIT_AT_THE_END_SECONDS = 30


class Evaluator:
    """One evaluation at a time: one that falls due meanwhile starts when the last has ended."""

    def __init__(self, job: Job, network: nn.Module) -> None:
        self._every, self._network = job.settings.run.eval_every, network
        self._job = job.pack() if self._every else b""
        self._mailbox = SharedFile()
        self._process: BaseProcess | None = None
        self._step: int | None = None  # at which the last evaluation began
        self._greedy = GreedyEvaluation(job, network)

    @property
    def holds_up_training(self) -> bool:
        return self._greedy.under_way

    def tend(self, metrics: Metrics, logs: Logs) -> None:
        self._greedy.tend(metrics, logs)
        if self._step is None:
            self._step = metrics.step
        if self._process is not None:
            self._collect(metrics, logs)
        elif self._every and metrics.step // self._every > self._step // self._every:
            self._step = metrics.step
            self._mailbox.write(to_bytes((self._job, dict(self._network.state_dict()), self._step)))
            self._process = processes.spawn(_evaluate, self._mailbox, name="evaluator")

    def _collect(self, metrics: Metrics, logs: Logs) -> None:
        if self._process is None or self._process.is_alive():
            return
        status, self._process = processes.end(self._process), None
        result: dict[str, Any] = (
            {"error": f"status {status}"} if status else from_bytes(self._mailbox.read())
        )
        if "error" in result:
            say(f"An evaluation failed ({result['error']}); training goes on.")
            return
        # Logged at the present step, since the steps in the logs never go back.
        logs.write(metrics.row(metrics.step, **result["figures"], eval_step=self._step))
        if result["clip"]:
            logs.write_image("eval/game", metrics.step, *result["clip"])
        logs.flush()

    def wait(self, metrics: Metrics, logs: Logs, stop: StopSignal) -> None:
        """Give an evaluation that is under way a little time to finish."""
        deadline = time.monotonic() + _WAIT_AT_THE_END_SECONDS
        while self._greedy.under_way and time.monotonic() < deadline:
            stop.check()
            self._greedy.tend(metrics, logs)
        while self._process is not None and time.monotonic() < deadline:
            stop.check()
            self._process.join(0.1)
            self._collect(metrics, logs)

    def close(self) -> None:
        if self._process is not None:
            processes.end(self._process)
        self._mailbox.close()
        self._greedy.close()


def _evaluate(mailbox: SharedFile) -> None:
    packed_job, weights, step = from_bytes(mailbox.read())
    try:
        job = Job.unpack(packed_job)
        with compute_settings(1):
            policy = Policy(job, weights, seed=job.settings.run.seed + step)
            result = _play(policy, job.settings.run.eval_episodes)
    except Exception as error:
        result = {"error": one_line(error)}
    mailbox.write(to_bytes(result))


def _play(policy: Policy, episodes: int) -> dict[str, Any]:
    with policy.make_env(render=True) as env:
        clip = _Clip(env)
        returns, lengths = zip(
            *(policy.play(env, i, clip.add) for i in range(episodes)), strict=True
        )
    figures = {"eval_return": statistics.fmean(returns), "eval_length": statistics.fmean(lengths)}
    return {"figures": figures, "clip": clip.as_gif()}


class _Clip:
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env, self._recording = env, env.render_mode == "rgb_array"
        self._frames: list[Image.Image] = []

    def add(self) -> None:
        if not self._recording or len(self._frames) == _CLIP_FRAMES:
            return
        try:
            frame = Image.fromarray(self._env.render())  # type: ignore[arg-type]
        except Exception as error:  # a missing drawing library should not cost the score
            say(f"Evaluation goes on without a clip ({one_line(error)})")
            self._recording = False
            return
        frame.thumbnail((_CLIP_SIDE, _CLIP_SIDE))
        self._frames.append(frame)

    def as_gif(self) -> tuple[bytes, int, int] | None:
        """The bytes, height and width."""
        if not self._frames:
            return None
        gif, (first, *rest) = io.BytesIO(), self._frames
        duration = max(20, 1000 // (self._env.metadata.get("render_fps") or 30))
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
        return gif.getvalue(), first.height, first.width
