"""Runs over a real Redis, with hosts as the processes that a user would start."""

import json
import os
import pickle
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import impala
from benchmarks.watching import wait_for
from helpers import assert_same_tensors, exhaustive, load, read_metrics
from impala.core.arrays import ArraySpec, allocate
from impala.transport.redis_server import Keys, Server
from impala.transport.wire import Codec, Malformed
from servers import RedisServer, free_port

LAYOUT = {"frames": ArraySpec((50, 84), torch.uint8), "reward": ArraySpec((3,), torch.float32)}


@pytest.fixture
def server():
    server = RedisServer()
    yield server
    server.kill()


@given(cut=st.integers(0, 200), flip=st.integers(0, 200))
def test_a_damaged_message_is_refused_or_still_right(cut, flip):
    codec, arrays = Codec(LAYOUT, compress=True), allocate(LAYOUT)
    arrays["frames"][::3] = 7
    message = bytearray(codec.encode({"version": 1}, arrays))
    assert len(message) < 200
    with pytest.raises(Malformed):
        codec.decode(bytes(message[: cut % len(message)]), version=int)
    message[flip % len(message)] ^= 16
    try:
        codec.decode(bytes(message), version=int)
    except Malformed:
        return
    assert_same_tensors(codec.arrays, arrays)


def test_a_bomb_a_pickle_and_a_nan_are_refused():
    codec, arrays = Codec(LAYOUT, compress=True), allocate(LAYOUT)
    arrays["reward"][1] = torch.nan
    bomb = b"{}\n" + zstandard.compress(bytes(50_000_000))
    for message in (bomb, pickle.dumps(arrays), b"[" * 9000 + b"\n", codec.encode({}, arrays)):
        with pytest.raises(Malformed):
            codec.decode(message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings", "score"),
    [
        ("impala", {"env": "CartPole-v1"}, 150),
        exhaustive("ape_x", {"env": "CartPole-v1"}, 100),
        ("r2d2", {"env": "toy_envs:Recall-v0", "lstm_units": 64}, 1),
        (
            "es",
            {"env": "CartPole-v1", "max_episode_length": 100, "n": 16, "act_by_argmax": True},
            90,
        ),
    ],
)
def test_each_algorithm_learns_and_leaves_no_key(algorithm, settings, score, server):
    result = impala.train(
        algorithm=algorithm, **settings, actors=1, redisserver=server.address, target_score=score,
        max_seconds=200,
    )  # fmt: skip
    assert result.reason == "target_score" and result.metrics["bytes_in"] > 0
    assert result.metrics["dropped_messages"] == 0 and server.client().keys() == []
    if algorithm == "es":
        updates = result.metrics["updates"]
        impala.train(
            algorithm="es", **settings, actors=0, max_gradient_updates=updates, save_path="b"
        )
        assert_same_tensors(load()["network"], load("b")["network"])


@pytest.mark.slow
def test_a_run_survives_its_server_its_hosts_garbage_and_a_resume(program, server):
    def host():
        return program(
            "actor", "-r", server.address, "--actors", "1", "--env", "toy_envs:Counter-v0"
        )

    def learner(**settings):
        return program(
            algorithm="ape_x", env="toy_envs:Counter-v0", env_kwargs={"seed_log": "seeds"},
            actors=0, envs_per_actor=2, redisserver=server.address, checkpoint_seconds=0.5,
            **settings,
        )  # fmt: skip

    def epsilons_from_now():
        step = run.progress()["step"]
        run.wait_for_steps(1500)
        return {row["epsilon"] for row in read_metrics(key="epsilon") if row["step"] > step + 500}

    first, second = host(), host()
    wait_for(lambda: "Waiting for a learner" in first.stderr)
    run, client = learner(), server.client()
    wait_for(lambda: len(epsilons_from_now()) == 4)
    assert len(set(Path("seeds").read_text().split())) == 4

    (job,) = client.keys("*:job")
    keys = Keys(job.decode().split("{")[1].split("}")[0])
    assert all(key.decode().startswith(keys.prefix) for key in client.scan_iter())
    client.rpush(keys.chunks, b"garbage", pickle.dumps(os.getcwd), bytes(3_000_000))
    client.hset(keys.hosts, "stranger", "[]")
    wait_for(lambda: run.progress()["dropped_messages"] == 4)

    run.process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    assert client.llen(keys.chunks) <= 2
    client.lpop(keys.chunks)  # one host's chunk is lost, while the other keeps the learner busy
    run.process.send_signal(signal.SIGCONT)
    wait_for(lambda: len(epsilons_from_now()) == 4)

    run.process.send_signal(signal.SIGSTOP)
    client.flushall()
    run.process.send_signal(signal.SIGCONT)
    wait_for(lambda: len(epsilons_from_now()) == 4)

    server.kill()
    wait_for(lambda: "retrying" in run.stderr)
    server.start()
    wait_for(lambda: len(epsilons_from_now()) == 4)

    second.close()
    wait_for(lambda: run.progress()["actors"] == 1)
    assert sorted(epsilons_from_now()) == pytest.approx([0.4**8, 0.4])

    run.close()
    step = load()["step"]
    learner(total_steps=step + 1000).finish()
    assert load()["step"] >= step + 1000
    assert "has finished" in first.finish().stderr and server.client().keys() == []


@pytest.mark.slow
def test_tls_and_a_password_that_reaches_no_file(cli):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem "
        "-out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    cert, key = Path("cert.pem").resolve(), Path("key.pem").resolve()
    server = RedisServer(
        "--requirepass", "sesame@/1", "--tls-cert-file", cert, "--tls-key-file", key,
        "--tls-auth-clients", "no", tls=True,
    )  # fmt: skip
    url = f"rediss://:sesame%40%2F1@{server.address}/2?ssl_ca_certs={cert}"
    try:
        flags = ("-e", "CartPole-v1", "--actors", 1, "--total_steps", 500, "-r")
        refusals = [
            cli(*flags, wrong)
            for wrong in (url.replace("%40", "x"), url.replace("%2F", "/"), url.split("?")[0])
        ] + [cli(url), cli("actor", "-r", "x", url)]
        assert [status for status, *_ in refusals] == [2] * 5 and not Path("runs").exists()
        assert "password" in refusals[0][2] and "certificate" in refusals[2][2]
        assert (success := cli(*flags, url))[0] == 0
    finally:
        server.kill()
    assert "sesame" not in str([refusals, success])
    assert not [p for p in Path().rglob("*") if p.is_file() and b"sesame" in p.read_bytes()]


REFUSALS = {
    "ACL SETUSER default -rpush": "no permissions",
    "ACL SETUSER default resetkeys ~other:*": "no permissions",
    "CONFIG SET maxmemory 1": "maxmemory",
    "CONFIG SET min-replicas-to-write 1": "replicas",
}


@pytest.mark.parametrize("command", ["train", "actor"])
@pytest.mark.parametrize("refusal", [*REFUSALS, "cluster"])
def test_a_server_that_refuses_is_named_at_the_start(cli, command, refusal):
    # The cluster's bus would otherwise take the port 10,000 higher, which may not exist.
    cluster = ("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    server = RedisServer(*cluster * (refusal == "cluster"))
    try:
        if refusal in REFUSALS:
            server.client().execute_command(*refusal.split())
        status, _, said = cli(command, "-r", server.address, "-e", "CartPole-v1")
    finally:
        server.kill()
    assert status == 2 and REFUSALS.get(refusal, "cluster") in said and not os.listdir()


@pytest.mark.slow
@pytest.mark.parametrize("refusal", ["CONFIG SET maxmemory 1", "ACL SETUSER default -blpop"])
def test_a_server_that_begins_to_refuse_ends_the_run_with_its_reason(refusal, server, monkeypatch):
    monkeypatch.setattr("impala.transport.redis_server._REFUSED_SECONDS", 0.5)
    client = server.client()
    with pytest.raises(impala.RunError, match=r"keeps refusing.*(maxmemory|no permissions)"):
        impala.train(
            env="CartPole-v1", actors=0, redisserver=server.address, log_seconds=0.1,
            callback=lambda row: client.execute_command(*refusal.split()) and None,
        )  # fmt: skip
    assert load()["step"] == 0


def test_a_busy_server_is_waited_for():
    server = RedisServer("--lua-time-limit", "1")
    ours = Server(server.address)
    try:
        server.client().connection_pool.get_connection().send_command("EVAL", "while 1 do end", 0)
        with pytest.raises(ours.errors, match="BUSY") as caught:
            wait_for(lambda: not ours.client.ping())
        ours.require_reachable()
    finally:
        server.kill()
    assert not ours.is_refusal(caught.value)


@pytest.mark.parametrize("command", ["train", "actor"])
def test_an_unreachable_server_is_named_at_the_start(command, cli):
    address = f"127.0.0.1:{free_port()}"
    status, _, message = cli(command, "-r", address)
    assert status == 2 and f"cannot use Redis at {address}" in message and not os.listdir()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "planted:X-v0"}, "give it here as --env"),
        ({"env": "planted:make()"}, "give it here as --env"),
        ({"env": "CartPole-v1", "torso": "planted:Torso"}, "give it here as --torso"),
        ({"env": "CartPole-v1", "torso": "planted"}, "give it here as --torso"),
        ({"env": "CartPole-v1,planted:X-v0"}, "give it here as --env"),
        ({"env": "CartPole-v1", "env_wrappers": ["planted:W"]}, "give it here as --env_wrappers"),
        ({"algorithm": "planted:PPO"}, "give it here as --algorithm"),
        ({"--a": "planted:PPO"}, "give it here as --algorithm"),
        ({"env": "CartPole-v1"}, "other spaces"),
        ({"gamma": 7}, "gamma must be at most 1"),
    ],
)
def test_an_actor_checks_what_the_server_says(settings, cause, server, cli):
    Path("planted.py").write_text("open('imported', 'w')")
    job = {"protocol": 1, "session": "1", "settings": settings, "spaces": {}}
    server.client().set(Keys("aa").job, json.dumps(job))
    status, _, message = cli("actor", "-r", server.address)
    assert status == 2 and cause in message and not Path("imported").exists()

    server.client().set(Keys("bb").job, json.dumps(job))
    server.client().set(Keys("cc").job, json.dumps(job), ex=9)  # what a killed learner leaves
    assert "aa, bb; pick one with --run" in cli("actor", "-r", server.address)[2]
