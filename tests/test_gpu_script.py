"""`./run gpu`, rehearsed on the CPU with tiny models."""

import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("benchmarks") / "gpu.py"


def test_every_part_runs_and_one_that_fails_stops_no_other(tmp_path):
    broken = os.environ | {"PYTEST_ADDOPTS": "--no-such-option"}
    command = [sys.executable, SCRIPT, "--device", "cpu", "--tiny", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=broken)
    table = (tmp_path / "table.md").read_text()
    assert (done.returncode, done.stdout) == (1, table), done.stderr
    tests, inputs, *sides = table.splitlines()[4:]
    assert "**failed" in tests and "written" in inputs
    assert len(sides) == 11 and all(" MB" in row for row in sides), table
    for task in ("speech-lm", "text2semantic"):
        peer, ours = (float(re.search(r"first loss ([\d.]+)", row)[1]) for row in sides if row.startswith(f"| {task}"))
        assert abs(peer - ours) < 1e-3
