"""Time to a score beside Stable-Baselines3's PPO, on the same cores for the same minutes.

python -m benchmarks.versus_ppo pong Hopper-v5 --minutes 20 --seeds 1 2 3

PPO trains first, until its published budget or the minutes are spent. This project then gets as
long as PPO took. Other flags go to main.py. A score is the mean of the last 20 episodes, and
start-up is not timed. Both are timed until they first reach the score that PPO ends with.
`plot OUT --x time` draws the runs.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.throughput import HERE, install
from benchmarks.time_to_score import MAIN
from impala.core.machine import usable_cores
from impala.reporting.logs import METRICS, read_rows
from impala.reporting.metrics import SCORE_EPISODES

COLUMNS = (
    "Task", "Seed", "Seconds", "PPO's frames", "PPO's score", "Our frames", "Our score",
    "PPO's seconds to its score", "Our seconds to it", "Times as soon",
)  # fmt: skip


def read_run(folder):
    """The last row, the last score, and the (seconds, score) after each episode from the 20th."""
    rows = list(read_rows(folder / METRICS))
    episodes = [row for row in rows if "episode_return" in row and not row.get("exploring")]
    returns = [row["episode_return"] for row in episodes]
    curve = [
        (episodes[end - 1]["seconds"], statistics.fmean(returns[end - SCORE_EPISODES : end]))
        for end in range(SCORE_EPISODES, len(returns) + 1)
    ]
    return rows[-1], statistics.fmean(returns[-SCORE_EPISODES:] or [math.nan]), curve


def seconds_to(target, curve):
    return next((when for when, score in curve if score >= target), math.inf)


def compare(python, task, seed, seconds, out, flags):
    theirs, ours = out / f"{task}-ppo-{seed}", out / f"{task}-ours-{seed}"
    command = [python, HERE / "peers/train_ppo.py", task, str(seed), str(seconds), theirs]
    subprocess.run(command, env=os.environ | {"CORES": str(usable_cores())}, check=True)
    their_end, their_score, their_curve = read_run(theirs)
    seconds = their_end["seconds"]
    where = ["--env" if "-v" in task else "--game_name", task, "--run_dir", ours, "--silent"]
    limits = [f"--seed={seed}", f"--max_seconds={seconds}"]
    subprocess.run([sys.executable, MAIN, *where, *limits, *flags], check=True)
    our_end, our_score, curve = read_run(ours)
    their_time, our_time = seconds_to(their_score, their_curve), seconds_to(their_score, curve)
    scores = (their_end["frames"], their_score, our_end["frames"], our_score)
    return seconds, *scores, their_time, our_time, their_time / our_time


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tasks", nargs="+", help="games, HalfCheetah-v5, Hopper-v5 or Walker2d-v5")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--minutes", type=float, default=math.inf, help="the most for one run")
    parser.add_argument(
        "--out", type=Path, default=Path("runs", time.strftime("ppo-%Y%m%d-%H%M%S"))
    )
    arguments, flags = parser.parse_known_args()
    python, seconds = install("stable_baselines3"), 60 * arguments.minutes

    line = "| {} | {} | {:,.0f} |" + " {:,.0f} | {:,.1f} |" * 2 + " {:,.0f} | {:,.0f} | {:.1f} |"
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for task in arguments.tasks:
        rows = []
        for seed in arguments.seeds:
            rows.append(compare(python, task, seed, seconds, arguments.out, flags))
            print(line.format(task, seed, *rows[-1]), flush=True)
        print(line.format(task, "median", *map(statistics.median, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
