"""Running the real program, and reading what it leaves behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.watching import actors_of, wait_for
from impala.actors.actor_loop import Player
from impala.core.arrays import NO_ORDER, Chunk, allocate
from impala.experiment.job import Job
from impala.experiment.resolve import read_layers, resolve

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
ENVIRON = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}


def exhaustive(*values):
    """A case of a parametrised test that only `-m exhaustive` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def as_flags(settings):
    text = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in settings.items()}
    return [f"--{name}={value}" for name, value in text.items()]


def read_metrics(logdir="logs", key="step"):
    path = Path(logdir) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [row for line in lines if key in (row := json.loads(line, parse_constant=refuse))]


def read_tensorboard(logdir="logs"):
    return EventAccumulator(str(logdir), size_guidance={"scalars": 0}).Reload()


def load(path="checkpoint.pt"):
    return torch.load(path, weights_only=True)


def snapshot(folder="."):
    """Every file's bytes, and False for each folder."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_same_tensors(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Program:
    """`python main.py`, in a process group of its own like a shell's job."""

    def __init__(self, *words, before=None, **settings):
        self.logdir = settings.get("logdir", "logs")
        self._output = Path(f"output-{time.monotonic_ns()}.txt")
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, ROOT / "main.py", *words, *as_flags(settings)],
                stdout=subprocess.PIPE, stderr=output, env=ENVIRON, text=True,
                start_new_session=True, preexec_fn=before,
            )  # fmt: skip
        self.pid = self.process.pid

    @property
    def stderr(self):
        return self._output.read_text()

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    def actors(self):
        return actors_of(self.pid)

    def progress(self):
        assert self.process.poll() is None, self.stderr
        return (read_metrics(self.logdir, "fps") or [{"step": 0, "actor_restarts": 0}])[-1]

    def wait_for_steps(self, more=1):
        start = self.progress()["step"]
        wait_for(lambda: self.progress()["step"] >= start + more)

    def finish(self, status=0, seconds=300):
        self.stdout, _ = self.process.communicate(timeout=seconds)
        assert self.process.returncode == status, self.stderr
        return self

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()


def settings_for(config=None, **keywords):
    return resolve(read_layers(keywords, config))


class Parts:
    """An actor and a learner side by side, to look at what passes between them."""

    def __init__(self, **keywords):
        sizes = {"actors": int(keywords.get("algorithm") != "dqn")}
        self.settings = settings = settings_for(**{"device": "cpu", **sizes, **keywords})
        job = Job.create(settings)
        self.network = job.build_network()
        self.layout = job.chunk_layout(self.network)
        self.player = Player(job, 1, b"", lambda: None)
        self.learner = job.build_learner(self.network)
        self.learner.prepare(job.make_envs)

    def chunk(self, order=NO_ORDER):
        arrays = allocate(self.layout)
        for name, weight in self.network.state_dict().items():
            self.player.weights[name].copy_(weight)
        self.player.actor.fill(arrays, order)
        return Chunk(arrays, 0, self.learner.updates if order else 0)
