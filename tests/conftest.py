import importlib.util
import os
import signal

# Tests share the cores, so a thread that spins while it waits takes the others' time.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import settings

from helpers import ROOT, Program
from impala.actors.ray_cluster import private_cluster
from impala.cli import main
from impala.core.processes import environment
from servers import RedisServer, needs

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _time_for_the_last_evaluation(monkeypatch):
    """On busy cores an evaluation can outlast the usual wait, and its row would be missing."""
    monkeypatch.setattr("impala.evaluation.evaluator._WAIT_AT_THE_END_SECONDS", 200.0)


@pytest.fixture
def program():
    """Starts the program, and kills what is left of it after the test."""
    started = []

    def start(*words, **flags):
        if not words:
            flags = {"logdir": "logs", "log_seconds": 0.2, "actors": 2, "device": "cpu"} | flags
        started.append(Program(*words, **flags))
        return started[-1]

    yield start
    for one in started:
        one.close()


@pytest.fixture(scope="module")
def redis_server():
    server = RedisServer()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def ray_cluster():
    """A head with two CPUs. Its workers find the toy environments, but get `impala` sent."""
    needs("Ray", importlib.util.find_spec("ray"))
    with private_cluster() as private, environment(private | {"PYTHONPATH": str(ROOT / "tests")}):
        from ray.cluster_utils import Cluster

        cluster = Cluster(True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        yield cluster
        cluster.shutdown()


@pytest.fixture
def cli(capsys):
    """The command line in this process, which saves importing PyTorch each time."""

    def call(*words):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return status, *capsys.readouterr()

    return call
