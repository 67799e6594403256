"""`report` and `plot`, on logs whose right answers are known."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from helpers import DATA, ENVIRON, ROOT, exhaustive, settings_for
from impala.tools import plot, scores

M = 1_000_000
STICKY = {"sticky_actions": 0.25, "terminal_on_life_loss": False, "noop_init": 0}


def write_run(name, episodes, end=None, **settings):
    """`episodes` maps frames to a return, or to a whole row."""
    folder = Path("runs", str(name))
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"algorithm": "impala"} | settings))
    rows = [
        {"frames": frames} | (x if isinstance(x, dict) else {"episode_return": x})
        for frames, x in episodes.items()
    ] + [{"frames": end, "fps": 1}] * bool(end)
    skip = 4 if "game_name" in settings else 1
    lines = [json.dumps({"step": x["frames"] // skip, "seconds": x["frames"]} | x) for x in rows]
    (folder / "metrics.jsonl").write_text("\n".join([*lines, '{"st']))


@pytest.fixture
def report(cli):
    def call(*words):
        status, out, errors = cli("report", "runs", "--json", *words)
        assert status == 0, errors
        return json.loads(out)

    return call


def draw(**options):
    return plot.draw(plot.Options(paths=("runs",), **options)).axes


def test_a_score_is_the_mean_of_the_last_million_frames_or_of_the_second_half(report, cli):
    exploring = {"episode_return": 1e6, "exploring": True}
    episodes = {M // 2: 1, M: 2, 2 * M: 4, 2 * M + 4: 8, 3 * M - 4: exploring, 3 * M: 16, 4 * M: 32}
    write_run("a", episodes, game_name="pong", seed=1)
    write_run("b", {M: 4, 3 * M - 8: 20}, end=3 * M, game_name="pong", seed=2)
    write_run("failed", {}, end=4, game_name="pong", seed=3)
    result = report()
    (row,) = result["rows"]
    assert (result["at"], row["seeds"], row["scores"], row["mean"]) == (3 * M, 2, [12, 20], 16)
    assert row["ci95"] == pytest.approx([16 - 12.7062 * 4, 16 + 12.7062 * 4], rel=1e-4)
    assert row["human_normalized"] == pytest.approx((16 + 20.7) / (14.6 + 20.7))
    assert report("--at", "1e6")["rows"][0]["scores"] == [2, 4]
    result = report("--at", 4 * M)
    assert result["rows"][0]["scores"] == [32] and len(result["left_out"]) == 2
    status, _, message = cli("report", "runs", "--at", 5 * M)
    assert status == 2 and "4,000,000" in message


def test_published_scores_need_the_same_protocol_and_budget(report, cli):
    for game, score in zip(scores.ATARI_5, (8401, -17.5, 4048, 1516, 2300), strict=True):
        write_run(game, {M: 0, 3 * M // 2: score, 2 * M + 400: score}, game_name=game, **STICKY)
    estimates = {x["variant"]: round(100 * x["atari5"], 1) for x in report()["aggregates"]}
    expected = {"impala": 19.0, "ppo": 3.8, "iqn": 10.9, "iqn_resnet": 25.0, "dreamerv3": 20.6}
    assert estimates.items() >= expected.items()  # worked out apart from this code
    table = cli("report", "runs", "--wide")[1]
    assert "13,863" in table and "Dopamine" in table and "Hafner" in table
    assert not report("--at", 3 * M // 2)["published"]
    others = [{"sticky_actions": 0}, {"terminal_on_life_loss": True}, {"atari_mode": 1}]
    for index, other in enumerate(others):
        write_run(index, {2 * M: 0}, game_name="pong", **STICKY | other)
    assert "pong" not in {row["env"] for row in report()["published"]}


def test_mujoco_has_published_scores_unless_the_task_was_changed(report):
    write_run("a", {M: 1}, env="Hopper-v5", env_kwargs={})
    write_run("b", {M: 1}, env="Walker2d-v5", env_kwargs={"forward_reward_weight": 2})
    found = {(row["env"], row["variant"]): row["mean"] for row in report()["published"]}
    assert found == {("Hopper-v5", "ppo_cleanrl"): 2382.86, ("Hopper-v5", "ppo_tianshou"): 2609.3}


@pytest.mark.slow
def test_aggregates_agree_with_scipy():
    from scipy import stats

    runs = np.random.default_rng(1).lognormal(size=(7, 5))
    result = scores.aggregate({f"game{i}": row for i, row in enumerate(runs)})
    statistics = {
        "median": lambda *games, axis: np.median(np.mean(games, axis), 0),
        "iqm": lambda *games, axis: stats.trim_mean(np.concatenate(games, axis), 0.25, axis),
    }
    for name, statistic in statistics.items():
        assert result[name] == pytest.approx(statistic(*runs, axis=-1))
        interval = stats.bootstrap(list(runs), statistic, method="percentile", rng=0)
        assert result[f"{name}_ci95"] == pytest.approx(interval.confidence_interval, rel=0.04)


@given(st.lists(st.floats(-10, 1e4), min_size=4, max_size=4), st.sampled_from([5, 9]))
def test_a_game_with_more_seeds_weighs_no_more(values, seeds):
    games = {str(i): [x] * (1 if i else seeds) for i, x in enumerate(values)}
    result = scores.aggregate(games)
    assert result["iqm"] == pytest.approx(statistics.median(values), abs=1e-6)
    assert result["iqm_ci95"] is None


def test_labels_name_a_preset_or_else_what_differs(report):
    variants = {
        "default": ([], {}),
        "paper": (["paper"], {}),
        "paper, lr=0.001": (["paper"], {"lr": 0.001}),
        "sticky": (["sticky"], {}),
        "efficient": (["efficient"], {}),
        "batch_growth=1, batch_size=16": ([], {"batch_size": 16}),
        "gamma=0.9": ([], {"gamma": 0.9}),
        "atari_mode=1": ([], {"atari_mode": 1}),
    }
    for label, (presets, flags) in variants.items():
        for seed, game in enumerate(("pong", "pong", "boxing")):
            settings = settings_for(presets, game_name=game, seed=seed, actors=2, **flags)
            write_run(f"{label}/{seed}", {100: 1}, **settings.plain_values())
    result = report()
    assert {x["variant"]: Path(x["runs"][0]).parent.name for x in result["rows"]} == {
        label: label for label in variants
    }
    assert [row["seeds"] for row in result["rows"]] == [1] * 8 + [2] * 8
    assert {row["variant"] for row in result["aggregates"]} == set(variants)


def test_a_run_from_before_a_derived_setting_is_another_variant(report):
    settings = settings_for(actors=2).plain_values()
    write_run("new", {100: 1}, **settings)
    del settings["average_updates"]
    write_run("old", {100: 1}, **settings)
    labels = {Path(row["runs"][0]).name: row["variant"] for row in report()["rows"]}
    assert labels == {"old": "average_updates=1", "new": "average_updates=64"}


@pytest.mark.parametrize(
    ("algorithm", "label"),
    [("sb3_ppo", "sb3_ppo"), ("mine:Agent", "mine:Agent, unbounded_images=true")],
)
def test_only_a_run_of_this_trainer_can_be_from_an_older_release(report, algorithm, label):
    write_run("ours", {100: 1}, **settings_for(env="CartPole-v1", actors=2).plain_values())
    write_run("other", {100: 1}, algorithm=algorithm, env="CartPole-v1")
    assert {Path(x["runs"][0]).name: x["variant"] for x in report()["rows"]}["other"] == label


@pytest.mark.parametrize(
    "words", [["report", "runs"], exhaustive(["sweep", "--help"]), ["--version"]]
)
def test_a_reader_may_stop_reading_but_a_full_disk_is_an_error(words):
    write_run("one", {100: 1}, game_name="pong")

    def run_into(file):
        command = [sys.executable, ROOT / "main.py", *words]
        buffered = ENVIRON | {"PYTHONUNBUFFERED": ""}
        ended = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, env=buffered)
        return ended.returncode, ended.stderr.decode()

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        assert run_into(pipe) == (0, "")
        assert run_into(full) == (1, "error: [Errno 28] No space left on device\n")


def test_users_text_stays_text_in_the_table(cli):
    for index, text in enumerate(("a|b", "<b>\n*c*")):
        write_run(index, {10: index}, env="My-v0", env_kwargs={"x": text})
    lines = cli("report", "runs")[1].splitlines()
    assert all(line.replace("\\|", "").count("|") == 6 for line in lines[:4]) and not lines[4]
    assert r"\<b>" in lines[2] + lines[3]


def test_a_copy_is_no_second_seed_and_changed_settings_are_named(cli):
    for name, episodes in (("copy", {10: 1}), ("original", {10: 1, 20: 3})):
        write_run(name, episodes, env="My-v0", lr=0.2)
        Path("runs", name, "run_id").write_text("abc\n")
    parts = [{"step": step, "settings": {"lr": lr}} for step, lr in ((0, 0.1), (10, 0.2))]
    Path("runs/original/settings.jsonl").write_text("".join(json.dumps(x) + "\n" for x in parts))
    _, out, message = cli("report", "runs", "--json")
    assert json.loads(out)["rows"][0]["scores"] == [3] and "changed lr at step 10" in message


def test_a_released_log_folder_is_reported(cli):
    status, out, _ = cli("report", DATA / "format_1" / "cartpole", "--json")
    assert status == 0 and json.loads(out)["rows"][0]["env"] == "CartPole-v1"


def test_several_tasks_get_a_row_and_a_panel_each(report):
    def episode(task, score):
        return {"episode_return": score, "task": task}

    episodes = {60: episode("Pong", 1), 80: episode("ALE/Boxing-v5", 5), 200: episode("Pong", 3)}
    write_run("both", episodes | {160: episode("ALE/Boxing-v5", 7)}, game_name="Pong,Boxing")
    write_run("alone", {100: 9}, game_name="pong")
    both = "tasks=Pong,Boxing"
    for words, expected in (((), [5, 9, 1]), (("--per_task",), [7, 9, 3])):
        rows = report(*words)["rows"]
        names = [(row["env"], row["variant"]) for row in rows]
        assert names == [("boxing", both), ("pong", "default"), ("pong", both)]
        assert [row["mean"] for row in rows] == expected
    assert [axes.get_title() for axes in draw()] == ["boxing", "pong"]


@pytest.mark.slow
def test_plot_joins_seeds_and_separates_settings(cli):
    for name, seed, lr, score in (("a", 1, 0.1, 2), ("b", 2, 0.1, 6), ("c", 1, 0.2, 9)):
        write_run(name, {4: score, 200: score}, game_name="pong", seed=seed, lr=lr)
    (axes,) = draw(x="frames")
    assert {line.get_label(): set(line.get_ydata()) for line in axes.lines} == {
        "lr=0.1 (mean and range of 2 runs)": {4},
        "lr=0.2": {9},
        "human": {14.6},
    }
    for band, margin in (("range", 2), ("std", 8**0.5), ("ci95", 12.7062 * 2)):
        (shape,) = draw(x="frames", band=band)[0].collections
        bounds = shape.get_paths()[0].get_extents().bounds
        assert bounds == pytest.approx((4, 4 - margin, 196, 2 * margin), rel=1e-4)
    for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")):
        assert cli("plot", "runs/a", "runs/b", "--x", "time", "--out", f"out.{suffix}")[0] == 0
        assert Path(f"out.{suffix}").read_bytes().startswith(start)


def test_plot_smooths_any_logged_key(cli):
    rows = {i: {"episode_return": 0, "info/ok": x} for i, x in enumerate((1, "no", 0, None, 5), 1)}
    write_run("a", rows | {6: {"entropy": 2}, 7: {"entropy": 4}}, env="My-v0")
    for options, last in (({}, [2, 4]), ({"window": 2}, [2.5, 3]), ({"span": 2}, [5, 3])):
        panels = draw(y=("info/ok", "entropy"), **options)
        assert [axes.lines[0].get_ydata()[-1] for axes in panels] == last
    status, _, message = cli("plot", "runs", "--y", "entrpy")
    assert status == 2 and "did you mean entropy" in message


def test_plot_draws_published_points_within_the_budget():
    write_run("a", {M: 0, 2 * M: 1}, game_name="alien", **STICKY)
    lines = {line.get_label(): line for line in draw(published=True)[0].lines}
    assert lines["dqn (published)"].get_xydata().tolist() == [[M / 4, 314.9], [M / 2, 522.9]]


def test_atari_5_counts_five_games_among_more(cli):
    for game in (*scores.ATARI_5, "boxing"):
        write_run(game, {2 * M: 1}, game_name=game)
    table = cli("report", "runs", "--wide")[1]
    assert "Atari-5, 5 games" in table and "Median, 6 games" in table
