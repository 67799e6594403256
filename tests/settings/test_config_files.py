import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import impala
from helpers import ROOT, settings_for
from impala.settings import yaml_file


def read(data):
    Path("my.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return settings_for("my.yaml").values


def without_comments(text):
    return re.sub(r" *#.*", "", text)


WAYS_TO_SAVE = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1 comment": lambda text: ("# café\n" + text).encode("latin-1"),
    "hyphens": lambda text: re.sub(r"(?m)^\w+", lambda key: key[0].replace("_", "-"), text),
    "markers": lambda text: f"%YAML 1.2\n---\n{text}...\n",
    "indented": lambda text: re.sub(r"(?m)^", "  ", text),
    "tabs": lambda text: text.replace(": ", ":\t").replace("\n\n", "\t\n\t\n"),
    "no-break spaces": lambda text: text.replace(": ", ":\xa0"),
    "quoted": lambda text: re.sub(r"(?m)^(\w+): (.+)$", r'"\1": "\2"', without_comments(text)),
    "yes and no": lambda text: text.replace("true", "Yes").replace("false", "OFF"),
    "json": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    "flow": lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=True),
    "canonical": lambda text: yaml.safe_dump(yaml.safe_load(text), canonical=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("preset", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_a_preset_means_the_same_however_it_is_saved(preset, way):
    assert read(WAYS_TO_SAVE[way](preset.read_text())) == settings_for(preset.stem).values


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("lr: 1e-4", "lr", 0.0001),
        ("total_steps: 8e7", "total_steps", 80_000_000),
        ("total_steps: 1_500", "total_steps", 1500),
        ("seed: 010", "seed", 10),
        ("seed: 9007199254740993", "seed", 9007199254740993),
        ("logdir: no", "logdir", "no"),
        ("logdir: 1.10", "logdir", "1.10"),
        ("logdir: 2026-01-02", "logdir", "2026-01-02"),
        ("", "seed", 123),
        ("# nothing\n---\n", "seed", 123),
        ("seed: null", "seed", 123),
        ("momentum: 0.9", "optimizer", "rmsprop"),
        (
            "algorithm: dqn\nenv: X\nenv_kwargs: {a: 1e-3, b: '1', c: [no, ~]}",
            "env_kwargs",
            {"a": 0.001, "b": "1", "c": [False, None]},
        ),
    ],
)
def test_values_as_people_type_them(text, name, value):
    assert read(text)[name] == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr: 1\nseed: 2\nlr: 3", "line 3: duplicate key 'lr'"),
        ("batch-size: 1\nbatch_size: 2", "duplicate"),
        ("gama: 0.9", "did you mean gamma"),
        ("gamma: 0,9", "gamma must be a finite number"),
        ("total_steps: 1:30", "finite number"),
        ("lr: [1]", "finite number"),
        ("lr:", "lr has no value"),
        ("```yaml\nlr: 1", "line 1 .*```yaml"),
        ("lr = 1", "name: value"),
        ("lr: 1\n  seed: 2", "line 2"),
        ("lr: 1\n---\nlr: 2", "several YAML documents"),
        ("lr: !!python/object/apply:os.getcwd []", "not supported"),
        ("env_kwargs: " + "[" * 30_000 + "]" * 30_000, "nest"),
        ("env_kwargs: [[[[[[[[1]]]]]]]]", "deeper than 8"),
        ("env_kwargs: &a [*a]", "more than 8 levels"),
        ("a: &a [" + "1," * 200 + "]\nb: [" + "*a," * 200 + "]", "10,000 values"),
        ("#" * 70_000, "65,536 bytes"),
        (b"\x00\x01\x80", "not YAML text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_refused(text, cause):
    with pytest.raises(impala.InputError, match=cause):
        read(text)


@given(st.text("ab:-[]{}&*!|>'\"#,?<=% \t\n1.", max_size=30))
def test_any_text_is_read_or_refused_cleanly(text):
    try:
        result = yaml_file.parse(text, "source")
    except impala.InputError as error:
        assert str(error).startswith("source")
    else:
        assert isinstance(result, str | list | dict | None)


def test_the_presets_hold_the_published_values():
    paper, original = settings_for("paper").agent, settings_for("original").agent
    assert (paper.length, paper.batch_size, paper.lr, paper.epsilon) == (20, 32, 6e-4, 0.01)
    assert (original.batch_size, original.lr, original.entropy_cost) == (2, 4.8e-4, 0.00025)
    assert settings_for("paper", optimizer="adam").agent.optimizer == "adam"


@pytest.mark.parametrize(
    ("cores", "actors", "threads", "batch"),
    [(1, 1, 1, 8), (2, 2, 1, 8), (8, 4, 4, 8), (64, 8, 8, 16)],
)
def test_default_sizes_follow_the_cores(monkeypatch, cores, actors, threads, batch):
    monkeypatch.setattr("impala.experiment.config.usable_cores", lambda: cores)
    values = settings_for(device="cpu").values
    assert (values["actors"], values["learner_threads"], values["batch_size"]) == (
        actors,
        threads,
        batch,
    )
