"""How long the learner's idle threads spin, as OpenMP itself reports it."""

import re
import subprocess
import sys

import pytest

from helpers import ENVIRON, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="PyTorch has GNU OpenMP only on Linux"),
]

COMMAND = [ROOT / "main.py", "--help"]
SCRIPT = """
import os, impala
impala.train(env="CartPole-v1", actors=0, total_steps=100, run_dir="run", silent=True)
assert "GOMP_SPINCOUNT" not in os.environ
"""


@pytest.mark.parametrize(
    ("words", "variables", "spins"),
    [
        (COMMAND, {}, 1000),
        (["-c", SCRIPT], {}, 1000),
        (COMMAND, {"GOMP_SPINCOUNT": "77"}, 77),
        (COMMAND, {"OMP_WAIT_POLICY": "PASSIVE"}, 0),
    ],
)
def test_idle_threads_spin_briefly_unless_the_user_chooses(words, variables, spins):
    environ = {k: v for k, v in ENVIRON.items() if k not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")}
    environ |= variables | {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = subprocess.run([sys.executable, *words], env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)[0] == str(spins)
