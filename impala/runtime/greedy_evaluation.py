"""`--eval_freq`: greedy episodes in the learner's process, while training pauses."""

import statistics
import time
from collections.abc import Generator

from torch import nn

from impala.console import say
from impala.errors import one_line
from impala.runtime.job import Job
from impala.runtime.logs import Logs
from impala.runtime.metrics import Metrics
from impala.runtime.policy import Policy

_SLICE_SECONDS = 0.1  # between slices the loop logs, saves and answers signals


class GreedyEvaluation:
    def __init__(self, job: Job, network: nn.Module) -> None:
        self._job, self._network, self._every = job, network, job.settings.run.eval_freq
        self._round: int | None = None
        self._playing: Generator[None, None, None] | None = None

    @property
    def under_way(self) -> bool:
        return self._playing is not None

    def tend(self, metrics: Metrics, logs: Logs) -> None:
        if not self._every:
            return
        previous, self._round = self._round, metrics.episodes // self._every
        if previous not in (None, self._round):
            self._playing = self._play(metrics, logs)
        deadline = time.monotonic() + _SLICE_SECONDS
        try:
            for _ in self._playing or ():
                if time.monotonic() > deadline:
                    return
        except Exception as error:
            say(f"An evaluation failed ({one_line(error)}); training goes on.")
        self._playing = None

    def _play(self, metrics: Metrics, logs: Logs) -> Generator[None, None, None]:
        run, returns, lengths = self._job.settings.run, [], []
        policy = Policy(self._job, self._network.state_dict(), True, run.seed + metrics.step)
        with policy.make_env() as env:
            for episode in range(run.eval_episodes):
                for so_far in policy.steps(env, episode):
                    total, length = so_far
                    yield
                returns.append(total)
                lengths.append(length)
        means = {"eval_return": statistics.fmean(returns), "eval_length": statistics.fmean(lengths)}
        logs.write(metrics.row(metrics.step, **means, eval_step=metrics.step))

    def close(self) -> None:
        if self._playing is not None:
            self._playing.close()
