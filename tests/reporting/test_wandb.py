"""Real W&B runs, always offline."""

import json
import struct
import sys
from pathlib import Path

import pytest

import impala
from benchmarks.watching import wait_for
from helpers import ENVIRON, load, read_metrics

SMALL = {"env": "CartPole-v1", "actors": 0, "logdir": "logs"}
_BLOCK = 32768


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{x}_DIR": str(tmp_path / x) for x in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(ENVIRON, name, value)
    import wandb

    yield wandb
    wandb.teardown()


def records():
    """Those of all offline runs. A file is a LevelDB log: blocks of fragments of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path().rglob("offline-run-*/*.wandb")):
        data, position, record = path.read_bytes(), 7, b""
        while position + 7 <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, position)
            record += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4) and position <= len(data):  # whole, or the last fragment
                yield Record.FromString(record)
                record = b""
            position += -position % _BLOCK if -position % _BLOCK < 7 else 0


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(key):
    rows = (as_dict(record.history.item) for record in records() if record.HasField("history"))
    return [row for row in rows if key in row]


@pytest.mark.slow
def test_wandb_holds_the_episodes_of_the_log_across_a_kill_and_resumes(wandb, program):
    impala.train(**SMALL, total_steps=500, wandb_project="test", lr=0.002)
    killed = program(**SMALL, total_steps=10**6)
    wait_for(lambda: read_metrics()[-1]["step"] > load()["step"] + 200)
    killed.process.kill()
    killed.process.wait()
    impala.train(**SMALL, total_steps=load()["step"] + 500)

    assert Path("logs/metrics.dropped.jsonl").exists()
    episodes, sent = read_metrics(key="episode_return"), history("episode_return")
    assert len(episodes) > 10
    assert [{key: row[key] for key in episodes[0]} for row in sent] == episodes
    steps = [row["_step"] for row in history("step")]
    assert steps == list(range(len(read_metrics())))
    runs = [record.run for record in records() if record.HasField("run")]
    assert {run.run_id for run in runs} == {Path("logs/run_id").read_text().strip()}
    assert as_dict(runs[0].config.update)["lr"] == 0.002


@pytest.mark.slow
def test_sync_tensorboard_records_the_episodes(wandb, request):
    with wandb.init(project="test", sync_tensorboard=True):
        request.addfinalizer(wandb.tensorboard.unpatch)  # W&B's patch outlives its run
        impala.train(**SMALL, total_steps=500)
    returns = [row["episode_return"] for row in read_metrics(key="episode_return")]
    assert returns and [row["episode/return"] for row in history("episode/return")] == returns


def test_without_the_package_the_error_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    status, _, message = cli("--env", "CartPole-v1", "--wandb_project", "test")
    assert status == 2 and 'pip install ".[wandb]"' in message and not list(Path().iterdir())
