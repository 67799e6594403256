"""Kills, hangs, signals and full disks, on the real program."""

import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import impala
from benchmarks.watching import is_running, wait_for
from helpers import ROOT, exhaustive, load, read_metrics, read_tensorboard
from impala.core.machine import usable_cores, usable_memory
from impala.core.supervision import Health

CARTPOLE, FAULTY = "CartPole-v1", "toy_envs:Faulty-v0"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def assert_all_gone(processes):
    wait_for(lambda: not any(map(is_running, processes)), seconds=10)


def shared_memory_inodes(processes):
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    return {int(line.split()[4]) for line in maps.splitlines() if " /dev/shm/" in line}


@pytest.mark.slow
@pytest.mark.parametrize("kills", [12, exhaustive(50)])
def test_training_goes_on_after_kills_at_random_moments(program, kills):
    run, chance, killed = program(env=CARTPOLE), random.Random(0), set()
    wait_for(run.actors)
    while len(killed) < kills:
        if len(killed) % 10 == 9:
            run.wait_for_steps(1000)  # the other kills mostly hit start-up
        time.sleep(chance.random() * 0.3)
        victim = chance.choice(wait_for(lambda: [a for a in run.actors() if a not in killed]))
        victim.kill()
        killed.add(victim)
    wait_for(lambda: run.progress()["actor_restarts"] == kills)
    run.wait_for_steps(2000)
    assert run.stderr.count("was killed by SIGKILL") == kills


@pytest.mark.slow
@pytest.mark.parametrize("during_start_up", [False, True])
def test_a_stopped_actor_is_named_killed_and_replaced(program, during_start_up):
    run = program(env=CARTPOLE, actors=1)
    if not during_start_up:
        run.wait_for_steps()
    (actor,) = wait_for(run.actors)
    actor.suspend()
    wait_for(lambda: run.progress()["actor_restarts"] == 1)
    run.wait_for_steps()
    assert f"actor 0 (pid {actor.pid})" in run.stderr and not is_running(actor)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("hang", "silent"), ("raise", "the toy broke")])
def test_one_hang_or_crash_costs_one_restart(program, fault, words):
    faults = {"fault": fault, "once": "done"}
    run = program(
        env=FAULTY, env_kwargs=faults, actors=1, actor_timeout=1, total_steps=2000
    ).finish()
    assert words in run.stderr and read_metrics()[-1]["actor_restarts"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "at", "words"),
    [("raise", 50, "ZeroDivisionError: the toy broke"), ("segfault", 5, "Segmentation fault")],
)
def test_an_error_that_comes_straight_back_ends_the_run(program, fault, at, words):
    run = program(env=FAULTY, env_kwargs={"fault": fault, "at": at}, actors=1).finish(1)
    assert words in run.stderr.split("error: ")[-1] and "toy_envs.py" in run.stderr
    assert load()["step"] == read_metrics()[-1]["step"]


@pytest.mark.slow
def test_a_slow_environment_is_left_alone(program):
    slow = {"fault": "slow", "seconds": 0.2}
    program(
        env=FAULTY,
        env_kwargs=slow,
        actors=1,
        actor_timeout=1,
        envs_per_actor=8,
        length=2,
        total_steps=16,
    ).finish()
    assert read_metrics()[-1]["actor_restarts"] == 0


@pytest.mark.slow
def test_a_suspended_run_replaces_nobody(program):
    run = program(env=CARTPOLE, actor_timeout=2)
    run.wait_for_steps(5000)
    os.killpg(run.pid, signal.SIGSTOP)
    time.sleep(5)
    os.killpg(run.pid, signal.SIGCONT)
    run.wait_for_steps(5000)
    assert run.progress()["actor_restarts"] == 0


def test_patience_doubles_with_each_hang_until_the_run_ends():
    health, waited = Health("actor 0", timeout=10), []
    with pytest.raises(impala.RunError, match="actor_timeout"):
        while True:
            health.begin(heartbeats=0)
            waited.append(0)
            while not health.observe(1, heartbeats=1, waiting=False, stopped=False):
                waited[-1] += 1
    assert waited == [11, 21, 41, 81]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "actors"), [(signal.SIGINT, 2), exhaustive(signal.SIGTERM, 2), (signal.SIGINT, 0)]
)
def test_a_signal_to_the_whole_job_saves_and_exits(program, number, actors):
    run = program(env=CARTPOLE, actors=actors)
    run.wait_for_steps()
    children = run.children()
    os.killpg(run.pid, number)
    run.finish(128 + number, seconds=10)
    assert load()["step"] == read_metrics()[-1]["step"] > 0
    assert "Traceback" not in run.stderr
    assert_all_gone(children)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["imports", "spawning", "a hung environment"])
def test_ctrl_c_is_prompt_at_any_moment(program, moment):
    if moment == "a hung environment":
        run = program(env=FAULTY, env_kwargs={"fault": "hang", "once": "hung"}, actors=0)
        wait_for(Path("hung").exists)
    else:
        run = program(env=CARTPOLE)
        wait_for(
            run.actors
            if moment == "spawning"
            else lambda: psutil.Process(run.pid).memory_info().rss > 6e7
        )
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in run.finish(130, seconds=10).stderr


@pytest.mark.slow
@linux_only
def test_sigkill_leaves_nothing_and_the_same_command_goes_on(program):
    flags = {"env": "toy_envs:Counter-v0", "env_kwargs": {"length": 50}, "checkpoint_seconds": 2}
    run = program(**flags)
    wait_for(
        lambda: (
            Path("checkpoint.pt").exists() and 0 < load()["step"] < run.progress()["step"] - 2000
        )
    )
    children = run.children()
    # Only this run's files count, because other tests use /dev/shm meanwhile.
    mapped = shared_memory_inodes([run, *children])
    run.actors()[0].suspend()
    run.process.kill()
    assert_all_gone(children)
    assert mapped and not [entry for entry in os.scandir("/dev/shm") if entry.inode() in mapped]

    saved, before = load()["step"], read_metrics()
    with open("logs/metrics.jsonl", "a") as log:
        log.write('{"step": 12')
    program(**flags, total_steps=saved + 1000).finish()
    rows = read_metrics()
    kept = [row for row in before if row["step"] <= saved]
    assert rows[: len(kept)] == kept and len(kept) < len(before)
    for key in ("step", "seconds"):
        assert [row[key] for row in rows if "episode_return" in row] == sorted(
            row[key] for row in rows if "episode_return" in row
        )
    assert [row["step"] for row in rows] == sorted(row["step"] for row in rows)
    assert [event.step for event in read_tensorboard().Scalars("episode/return")] == [
        row["step"] for row in rows if "episode_return" in row
    ]
    assert str(before[-1]["step"]) in Path("logs/metrics.dropped.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("nan_reward", "reward"), ("inf_observation", "observation"), ("huge_reward", "loss")],
)
def test_a_non_finite_number_ends_the_run_and_reaches_no_checkpoint(program, fault, cause):
    faults = {"fault": fault, "at": 300}
    run = program(env=FAULTY, env_kwargs=faults, actors=1, checkpoint_seconds=0.01).finish(1)
    assert f"non-finite {cause}" in run.stderr and "Traceback" not in run.stderr
    assert load()["step"] > 0
    assert all(weight.isfinite().all() for weight in load()["network"].values())


@pytest.mark.slow
@linux_only
def test_descriptors_stay_flat_under_a_low_limit_and_actors_have_one_thread(program):
    run = program(
        env=CARTPOLE, before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    )
    launcher = psutil.Process(run.pid)

    def descriptors():
        run.wait_for_steps(4000)
        return sorted(process.num_fds() for process in [launcher, *run.actors()])

    descriptors()
    before = descriptors()
    for restarts in range(1, 4):
        run.actors()[0].kill()
        wait_for(lambda: run.progress()["actor_restarts"] == restarts)  # noqa: B023
        wait_for(lambda: len(run.actors()) == 2)
    wait_for(lambda: descriptors() == before)
    assert [actor.num_threads() for actor in run.actors()] == [1, 1]


@pytest.mark.slow
def test_actors_idle_while_the_learner_is_stopped(program):
    run = program(env=CARTPOLE)
    run.wait_for_steps(20_000)
    actors = run.actors()
    run.process.send_signal(signal.SIGSTOP)

    def idle():
        before = [(a.cpu_times(), a.memory_info()) for a in actors]
        time.sleep(1)
        return before == [(a.cpu_times(), a.memory_info()) for a in actors]

    assert wait_for(idle, seconds=15)


@pytest.mark.slow
def test_kills_during_saves_leave_a_whole_checkpoint(program):
    step = 0
    for _ in range(3):
        run = program(
            game_name="pong", actors=0, envs_per_actor=1, length=2, checkpoint_seconds=0.001
        )
        wait_for(lambda: Path("checkpoint.pt").exists() and load()["step"] > step)  # noqa: B023
        while not Path("checkpoint.pt.partial").exists():
            assert run.process.poll() is None
        run.process.kill()
        run.finish(-signal.SIGKILL)
        assert load()["step"] > step
        step = load()["step"]


@pytest.mark.slow
@linux_only
def test_a_full_disk_keeps_the_last_checkpoint_and_training_goes_on(program):
    run = program(env=CARTPOLE, actors=1, checkpoint_seconds=0.3)
    run.wait_for_steps()
    launcher, unlimited = psutil.Process(run.pid), resource.RLIM_INFINITY
    # A limit on file sizes fails a write half way, as a full disk does.
    launcher.rlimit(resource.RLIMIT_FSIZE, (20_000, unlimited))
    wait_for(lambda: "cannot save" in run.stderr and "metrics.jsonl" in run.stderr)
    step = load()["step"]
    launcher.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    wait_for(lambda: load()["step"] > step)
    run.process.terminate()
    run.finish(143)
    assert len(read_metrics(key="episode_return")) == read_metrics()[-1]["episodes"]

    before = Path("checkpoint.pt").read_bytes()
    run = program(
        before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)), actors=0
    )
    assert "cannot save" in run.finish(1).stderr
    assert Path("checkpoint.pt").read_bytes() == before


@pytest.mark.slow
def test_two_runs_cannot_share_a_save_path(program, cli):
    run = program(env=CARTPOLE, actors=0)
    run.wait_for_steps()
    Path("link.pt").symlink_to("checkpoint.pt")
    status, _, message = cli("--save_path", "link.pt", "--logdir", "other")
    assert status == 2 and "in use by another run" in message and not Path("other").exists()
    run.wait_for_steps()


@pytest.mark.slow
def test_a_small_dev_shm_is_refused_with_the_size_needed():
    mount = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount, "true"], capture_output=True).returncode
    ):
        pytest.skip("cannot mount a private /dev/shm")
    command = [*mount, sys.executable, ROOT / "main.py", "--total_steps=200", "--actors=2"]
    refused = subprocess.run([*command, "--length=200"], capture_output=True, text=True)
    assert refused.returncode == 2 and "MB of /dev/shm, and 67 MB are free" in refused.stderr
    assert subprocess.run(command, capture_output=True).returncode == 0


@linux_only
def test_cores_and_memory_follow_affinity_and_cgroups(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    cores = os.sched_getaffinity(0)
    write("proc/self/cgroup", "0::/job/step\n4:cpu,cpuacct:/old\n")
    write("sys/fs/cgroup/job/step/cpu.max", "max 100000")
    write("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "-1")
    write("sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "100000")
    assert usable_cores(tmp_path) == len(cores)
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        assert usable_cores(tmp_path) == 1
    write("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "100000")
    assert usable_cores(tmp_path) == 1
    write("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "-1")
    write("sys/fs/cgroup/job/cpu.max", "50000 100000")
    write("sys/fs/cgroup/job/memory.max", "1000")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 1000)
