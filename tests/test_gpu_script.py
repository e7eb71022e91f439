"""`./run gpu`, on the pretend GPU with tiny models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pretend_cuda
import pytest

SCRIPT = Path(__file__).with_name("benchmarks") / "gpu.py"


def test_every_part_runs_and_one_that_fails_stops_no_other(tmp_path):
    if reason := pretend_cuda.unavailable():
        pytest.skip(reason)
    broken = os.environ | {"PYTEST_ADDOPTS": "--no-such-option"}
    command = [sys.executable, SCRIPT, "--pretend", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=broken)
    table = (tmp_path / "table.md").read_text()
    assert (done.returncode, done.stdout) == (1, table), done.stderr
    device, tests, inputs, *sides = table.splitlines()[4:]
    assert "Pretend GPU" in device and "**failed" in tests and "written" in inputs
    assert len(sides) == 12 and all(" MB" in row for row in sides), table
    kernels = {tuple(row.split(" | ")[:2]): row.split(" | ")[4] for row in sides}
    assert kernels["| retrieval, BERT-base", "graftwork"].startswith("flash_attention"), table
    assert kernels["| speech-lm, Llama 1 B, LoRA", "graftwork"].startswith("flash_attention"), table
    for task in ("speech-lm", "text2semantic"):
        peer, ours = (float(re.search(r"first loss ([\d.]+)", row)[1]) for row in sides if row.startswith(f"| {task}"))
        assert abs(peer - ours) < 2e-2  # in bf16
