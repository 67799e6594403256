"""Signals, timeouts, limits, progress and the fault table, in each place where environments run."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import impala
from benchmarks.watching import is_running, wait_for
from helpers import ENVIRON, as_flags, assert_same_tensors, load, read_metrics
from stuck_envs import faults
from toy_envs import Counter

STUCK = "stuck_envs:Stuck()"
DQN = {"algorithm": "dqn", "total_steps": 64, "eval_episodes": 1, "replaysize": 1000}
ES = {"algorithm": "es", "actors": 0, "n": 2, "max_gradient_updates": 1}
RUNS = {
    "first look": DQN | {"eval_freq": 0},
    "actor": DQN | {"eval_freq": 0},
    "random play": ES,
    "evaluation": DQN | {"eval_freq": 5, "total_steps": 320},
}
slow = pytest.mark.slow


def flags(place, fault, settings=None, **keywords):
    env = {"env": STUCK, "env_kwargs": {"place": place, "fault": fault, **keywords}}
    return as_flags(RUNS[place] | env | {"logdir": "logs"} | (settings or {}))


@slow
@pytest.mark.parametrize("place", RUNS)
def test_a_signal_ends_a_hung_environment(cli, place):
    number = signal.SIGTERM if place == "actor" else signal.SIGINT
    status, _, said = cli(*flags(place, "hang", signal_first=int(number)))
    assert status == 128 + number and faults() == 1 and "Traceback" not in said
    assert "Saved step" in said or place == "first look"


@slow
@pytest.mark.parametrize(
    ("place", "fault"), [*((place, "hang") for place in RUNS), ("actor", "hang_and_swallow")]
)
def test_a_hang_is_named_and_training_goes_on(cli, place, fault):
    status, _, said = cli(*flags(place, fault, {"actor_timeout": 0.5}))
    assert status == 0 and "was silent for" in said and "time.sleep(600)" in said
    assert read_metrics(key="fps")[-1]["actor_restarts"] >= (place == "actor")
    assert read_metrics(key="eval_return") or place != "evaluation"


@slow
@pytest.mark.parametrize("place", ["actor", "random play"])
def test_a_crash_is_retried_and_the_third_ends_the_run_with_its_traceback(cli, place):
    status, _, said = cli(*flags(place, "refuse", times=3))
    last = said.split("error: ")[-1]
    assert status == 1 and "3 times in a row" in last and "stuck_envs.py" in last
    assert "ConnectionError: the simulator went away" in last and load()["step"] == 0
    assert cli(*flags(place, "refuse", times=5))[0] == 0 and faults() == 5 and load()["step"] > 0


def test_an_evaluation_that_keeps_crashing_is_switched_off_aloud(cli):
    status, _, said = cli(*flags("evaluation", "refuse", {"silent": True}, times=99))
    assert status == 0 and faults() == 3 and load()["step"] == 320
    assert said.count('stuck_envs.py", line') >= 3 and "without --eval_freq" in said


@slow
@pytest.mark.parametrize(
    ("place", "fault"), [("actor", "hang"), ("random play", "dawdle"), ("evaluation", "dawdle")]
)
def test_the_time_limit_holds_and_progress_goes_on(cli, place, fault):
    limits = {"max_seconds": 3, "log_seconds": 0.2, "actor_timeout": 900, "total_steps": 10**6}
    status, _, said = cli(*flags(place, fault, limits, times=9999, length=40))
    assert status == 0 and "Finished: max seconds" in said
    assert sum(row["fps"] == 0 for row in read_metrics(key="fps")) >= 2
    assert "greedy evaluation is running" in said or place != "evaluation"


@slow
def test_an_interrupted_random_play_gives_the_same_weights(cli):
    assert cli(*flags("random play", "hang", signal_first=2))[0] == 130
    assert cli(*flags("random play", "hang", signal_first=2))[0] == 0
    impala.train(**ES, env="toy_envs:Counter-v0", save_path="unbroken.pt")
    assert_same_tensors(load()["network"], load("unbroken.pt")["network"])
    assert any(x.any() for name, x in load()["network"].items() if name.endswith("mean"))


@slow
def test_a_callback_still_ends_the_run_while_the_environment_hangs():
    env = {"env": STUCK, "env_kwargs": {"place": "actor", "fault": "hang", "times": 9}}
    with pytest.raises(ZeroDivisionError):
        impala.train(**DQN, **env, log_seconds=0.2, callback=lambda row: 1 / (1 - faults()))
    assert faults() == 1


@slow
def test_a_second_ctrl_c_ends_a_run_that_is_stuck_outside_any_environment():
    def stuck(row):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        impala.train(env="CartPole-v1", actors=0, callback=stuck, callback_steps=1)
    assert load()["step"] > 0


@slow
def test_native_code_that_never_returns_costs_no_training(program):
    run = program(*flags("evaluation", "deadlock"))
    wait_for(faults)
    run.process.terminate()
    assert "cannot be interrupted" in run.finish(143, seconds=60).stderr
    assert load()["step"] == read_metrics()[-1]["step"] > 0


@slow
def test_a_second_ctrl_c_ends_a_process_in_which_python_cannot_run(program):
    run = program(*flags("actor", "deadlock_with_the_interpreter_lock"))
    wait_for(faults)
    children = run.children()
    for _ in range(2):
        time.sleep(1)
        os.killpg(run.pid, signal.SIGINT)
    run.finish(-signal.SIGKILL, seconds=60)
    wait_for(lambda: not any(map(is_running, children)))


def test_a_run_in_another_thread_is_supervised_and_leaves_nothing_behind():
    before = psutil.Process().children()
    env = {"env": STUCK, "env_kwargs": {"place": "actor", "fault": "refuse"}}
    thread = threading.Thread(target=impala.train, kwargs=DQN | env)
    thread.start()
    thread.join()
    assert impala.train(total_steps=128).metrics["actor_restarts"] == 1
    assert psutil.Process().children() == before


@slow
def test_a_background_evaluation_that_hangs_is_named_and_the_next_one_runs(capsys):
    env = {"env": STUCK, "env_kwargs": {"place": "evaluation", "fault": "hang"}}

    def until_a_score(row):
        time.sleep(0.2)  # which leaves the cores to the evaluations
        return not read_metrics(key="eval_return")

    impala.train(
        **env, actors=0, eval_every=100, actor_timeout=2, callback=until_a_score,
        callback_steps=1, logdir="logs",
    )  # fmt: skip
    said = capsys.readouterr().err
    assert "which was silent for" in said and "is still running" in said
    assert read_metrics(key="eval_return")[0]["eval_return"] == 3


@slow
def test_greedy_evaluation_on_cliff_walking_takes_no_more_steps_than_training(cli):
    status, _, said = cli(
        "-a", "dqn", "-e", "CliffWalking-v1", "--num_episodes", 1, "--eval_freq", 1,
        "--warmup_steps", 100_000, "--logdir", "logs", "--total_steps", 20_000,
    )  # fmt: skip
    row = read_metrics(key="eval_return")[0]
    assert status == 0 and "greedy evaluation" in said and "did not end in" in said
    assert row["eval_truncated"] == 1 and row["eval_length"] <= max(1000, 2 * row["step"])


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_slow_simulators_are_closed_after_ctrl_c_and_those_of_a_killed_actor_are_ended(program):
    def simulators(event):
        lines = Path("simulators").read_text().splitlines()
        return {int(line.split()[1]) for line in lines if line.startswith(event)}

    env = {"env": "stuck_envs:WithSimulator()", "env_kwargs": {"seconds": 1.5}}
    run = program(**env, actors=1, envs_per_actor=3)
    run.wait_for_steps()
    (actor,) = run.actors()
    assert actor.nice() == os.nice(0) and os.sched_getscheduler(actor.pid) == os.SCHED_BATCH
    orphans = actor.children()
    actor.kill()
    wait_for(lambda: run.progress()["actor_restarts"] and not any(map(is_running, orphans)))
    run.wait_for_steps()
    os.killpg(run.pid, signal.SIGINT)
    run.finish(130)
    assert len(orphans) == 3
    assert simulators("started") - simulators("closed") == {orphan.pid for orphan in orphans}


@slow
def test_a_factory_may_make_an_id_that_its_script_registered_under_the_guard(monkeypatch):
    monkeypatch.setitem(gym.registry, "Late-v0", gym.envs.registration.EnvSpec("Late-v0", Counter))
    assert impala.train(env=lambda: gym.make("Late-v0"), actors=1, total_steps=128).score == 3


COLLECTING_WHILE_WATCHED = """
import gc, threading, time
from impala.core import supervision, watchdog

def like_a_finalizer_that_closes_a_file(*_):
    if threading.current_thread() is not threading.main_thread():
        time.sleep(1e-3)

def descend(depth):
    descend(depth - 1) if depth else time.sleep(1e-4)

def play():
    while len(ticks) < 50:
        descend(500)
        time.sleep(1e-4)

watchdog._TICK_SECONDS, ticks = 1e-3, []
gc.callbacks.append(like_a_finalizer_that_closes_a_file)
gc.set_threshold(10)
watcher = watchdog.Watchdog(print, check=lambda: ticks.append(gc.isenabled()))
watcher.attempt(supervision.Health("the environment", 100), play)
watcher.stop()
assert all(ticks)
"""


def test_collecting_garbage_while_the_watchdog_reads_the_stack_crashes_nothing():
    script = [sys.executable, "-c", COLLECTING_WHILE_WATCHED]
    assert subprocess.run(script, env=ENVIRON, timeout=100).returncode == 0


def test_a_callback_fires_by_steps():
    steps = []
    result = impala.train(
        env="toy_envs:Counter-v0", actors=0, envs_per_actor=2, length=5, callback_steps=25,
        log_seconds=8, callback=lambda row: steps.append(row["step"]) or row["step"] < 100,
    )  # fmt: skip
    assert steps == [30, 50, 80, 100] and (result.reason, result.step) == ("callback", 100)
