"""Runs on a real Ray."""

import importlib.util
import os

import psutil
import pytest

import impala
from benchmarks.watching import is_running, wait_for
from helpers import assert_same_tensors, load
from servers import free_port, needs


@pytest.mark.slow
def test_impala_learns_on_a_local_ray_that_ends_with_the_run(program):
    needs("Ray", importlib.util.find_spec("ray"))
    run = program(env="CartPole-v1", ray_address="local", target_score=200)
    run.wait_for_steps()
    processes = psutil.Process(run.pid).children(recursive=True)
    addresses = {
        connection.raddr.ip.removeprefix("::ffff:")
        for process in filter(is_running, processes)
        for connection in process.net_connections()
        if connection.raddr
    }
    assert addresses <= {"127.0.0.1", "::1"}
    assert "Finished: target score" in run.finish().stderr
    wait_for(lambda: not any(map(is_running, processes)), 30)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_es_learns_the_same_weights_although_a_node_is_killed(ray_cluster):
    node, seen = ray_cluster.add_node(num_cpus=1), []

    def kill_the_node_once(row):
        seen.append(row["actors"])
        if seen.count(3) == 1 and row["actors"] == 3:
            ray_cluster.remove_node(node, allow_graceful=False)
        return not (row["actor_restarts"] and row["updates"] >= 20 and row["score"] >= 90)

    task = {
        "algorithm": "es",
        "env": "CartPole-v1",
        "max_episode_length": 100,
        "n": 16,
        "act_by_argmax": True,
    }
    result = impala.train(
        **task, actors=3, ray_address=ray_cluster.address, callback=kill_the_node_once,
        log_seconds=0.1, max_seconds=200,
    )  # fmt: skip
    assert result.reason == "callback" and result.metrics["actors"] == 2
    impala.train(**task, actors=0, max_gradient_updates=result.metrics["updates"], save_path="b")
    assert_same_tensors(load()["network"], load("b")["network"])


@pytest.mark.slow
def test_an_unreachable_cluster_is_named_at_the_start(cli):
    address = f"127.0.0.1:{free_port()}"
    status, _, message = cli("--ray_address", address)
    assert status == 2 and f"cannot use Ray at {address}" in message and not os.listdir()
