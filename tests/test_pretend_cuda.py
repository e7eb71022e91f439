"""The `gpu` tests, on the pretend device."""

import subprocess
import sys
from pathlib import Path

import pretend_cuda
import pytest

TESTS = Path(__file__).parent
SHARE = "matcha or text2semantic"
"""Two processes run side by side. Each further one would spend half a minute on imports."""


@pytest.mark.parametrize("share", [SHARE, f"not ({SHARE})"], ids=["some", "the rest"])
def test_the_gpu_tests_pass_on_the_pretend_device(share):
    if reason := pretend_cuda.unavailable():
        pytest.skip(reason)
    files = [file for file in TESTS.rglob("test_*.py") if "mark.gpu" in file.read_text() and file != Path(__file__)]
    options = ["-q", "-p", "no:cacheprovider", "-m", "gpu and not real_gpu", "-k", share]
    done = subprocess.run([sys.executable, TESTS / "pretend_cuda", *options, *files], capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
