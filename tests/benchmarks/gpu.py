"""All that needs a GPU, in nine minutes and without a network: the `gpu` tests, then each benchmark beside its peer.

`./run gpu` starts it; where nothing can be installed, so does `python tests/benchmarks/gpu.py`. It uses the checkout's
own sources, so only the libraries need to be there. Models have random weights. A part that fails or runs out of
time is reported, and the rest go on.
"""

import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import runpy
import shlex
import signal
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SECONDS = 525
"""Nine minutes, less the time to start and to clean up."""
TEST_SECONDS = 170
_PRELOADED = "sentence_transformers peft bitsandbytes"


@dataclass
class Benchmark:
    title: str
    script: str
    unit: str
    sides: list[str]
    """The peer first."""
    options: list[object]
    weight: int = 1
    """Of each side's share of the time."""


def benchmarks(inputs, tiny):
    steps, small_batch, codes, small_stack = ["--warm-up", 3, "--steps", 10], [], [], []
    if tiny:
        steps, small_batch = ["--warm-up", 1, "--steps", 1], ["--set", "train.batch_size=2"]
        codes = ["--codes", 64, "--lengths", 20, 24, 28, 32]
        small_stack = ["--set", "task.layers=1", "--set", "task.codebook_size=8"]
    clips, llama = ["--data", inputs / "clips", *steps, *small_batch], ["--base", inputs / "llama"]
    return [
        Benchmark(
            "retrieval, BERT-base",
            "retrieval_training",
            "pairs/s",
            ["sentence-transformers", "graftwork"],
            ["--base", inputs / "bert", "--data", inputs / "pairs", *steps],
        ),
        Benchmark(
            "speech-lm, Llama 1 B, LoRA",
            "speech_lm_step",
            "sequences/s",
            ["transformers + PEFT", "graftwork"],
            [*llama, "--start", inputs / "grown/start", *steps, *codes],
            weight=2,
        ),
        Benchmark(
            "matcha, ljspeech",
            "matcha_step",
            "clips/s",
            ["padded, fp32", "graftwork"],
            [*clips, "--set", "task.front_end=characters"],  # phonemes need espeak-ng's wheel
        ),
        Benchmark("text2semantic", "text2semantic_step", "clips/s", ["transformers", "graftwork"], clips + small_stack),
        Benchmark(
            "generation, Llama 1 B, LoRA",
            "generation_lora",
            "tokens/s",
            ["transformers", "graftwork"] + ([] if tiny else ["graftwork, compiled"]),
            [*llama, "--tokens", 8 if tiny else 64],
        ),
        Benchmark("train.frozen, Llama 1 B", "large_models", "", ["bf16", "nf4"], ["frozen", *llama]),
    ]


def use_the_checkout(site):
    """Put each package on the path, with the metadata by which plugins are found. Returns the absent libraries."""
    paths, needed = (
        [site, HERE.parent],
        {"pytest", "hypothesis", "peft", "sentence-transformers", "datasets", "bitsandbytes"},
    )
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    for file in [
        ROOT / "kernel/pyproject.toml",
        *ROOT.glob("plugins/*/pyproject.toml"),
        *ROOT.glob("contrib/*/pyproject.toml"),
    ]:
        project = tomllib.loads(file.read_text("utf-8"))["project"]
        name = project["name"]
        info = site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        points = project.get("entry-points", {}).get("graftwork", {})
        (info / "entry_points.txt").write_text("[graftwork]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
        paths.append(file.parent / "src")
        needed |= {re.match(r"[\w.-]+", line)[0] for line in project.get("dependencies", [])}
    sys.path[1:1] = map(str, paths)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")]))
    return sorted(name for name in needed if not version_of(name))


def version_of(name):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)


class Part:
    """A function in a process of its own, with its output in `log`."""

    def __init__(self, context, log, function, *arguments):
        self.log, self.began = log, time.monotonic()
        log.write_text("")
        self.process = context.Process(target=_logged, args=(log, function, *arguments))
        self.process.start()

    def wait(self, until):
        """Returns what went wrong, or `None`."""
        try:
            self.process.join(max(0, until - time.monotonic()))
            is_late = self.process.is_alive()
        finally:
            self.stop()
        if is_late:
            return f"out of time after {time.monotonic() - self.began:.0f} s"
        if self.process.exitcode:
            return f"failed with {self.process.exitcode}: {self.last_line()}"
        return None

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with what it has started
        self.process.kill()
        self.process.join()

    def last_line(self):
        return self.log.read_text(errors="replace").strip().rpartition("\n")[2]

    def result(self):
        """Libraries may write more while the process ends."""
        found = re.findall(r'\{"(?:rate|losses)".*\}', self.log.read_text(errors="replace"))
        return json.loads(found[-1]) if found else None


def _logged(log, function, *arguments):
    os.setsid()
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    function(*arguments)


def run_script(script, options, side):
    if side.startswith("graftwork") or script == "large_models":
        os.environ.pop("GRAFTWORK_PLAIN_KERNELS", None)
    else:
        os.environ["GRAFTWORK_PLAIN_KERNELS"] = "1"
    sys.argv = [str(HERE / f"{script}.py"), *map(str, options), "--side", side]
    runpy.run_path(sys.argv[0], run_name="__main__")


def name_the_gpus():
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. To rehearse without one, add --pretend.")
    capability = ".".join(map(str, torch.cuda.get_device_capability()))
    gpu = f"{torch.cuda.get_device_name()} ({torch.cuda.get_device_properties(0).total_memory / 1e9:.0f} GB)"
    print(f"{torch.cuda.device_count()} x {gpu}, compute capability {capability}, CUDA {torch.version.cuda}")


def run_tests():
    import pytest

    files = [
        str(file) for file in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.gpu", file.read_text("utf-8"))
    ]
    options = ["-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider", "-m", "gpu"]
    sys.exit(pytest.main([*options, *sorted(files)]))


def write_inputs(inputs, tiny):
    import synthetic

    synthetic.write_bert(inputs / "bert", tiny)
    synthetic.write_pairs(inputs / "pairs", *((64, 16) if tiny else (512, 250)))
    synthetic.write_llama(inputs / "llama", "tiny" if tiny else "1b")
    synthetic.write_clips(inputs / "clips", *((2, 1) if tiny else (64, 10)))
    (inputs / "grown").mkdir()
    speech_lm = next(each for each in benchmarks(inputs, tiny) if each.script == "speech_lm_step")
    run_script(speech_lm.script, speech_lm.options, "start")


class Table:
    """Written anew with each row, so that it outlasts whatever comes next."""

    def __init__(self, file, heading):
        self.file, self.has_failure = file, False
        self.lines = [
            heading,
            "",
            "| Part | Side | Speed | Peak memory | Attention | Notes |",
            "|---|---|---|---|---|---|",
        ]
        print(*self.lines, sep="\n", flush=True)

    def add(self, part, side="", speed="", memory="", attention="", note="", failure=None):
        if failure:
            self.has_failure, note = True, f"**{failure}**"
        self.lines.append(
            "| " + " | ".join(cell.replace("|", r"\|") for cell in (part, side, speed, memory, attention, note)) + " |"
        )
        print(self.lines[-1], flush=True)
        self.file.write_text("\n".join(self.lines) + "\n", "utf-8")


def cells(result, peer, unit):
    speed, memory = "", f"{result['megabytes']:.0f} MB"
    if "rate" in result:
        speed = f"{result['rate']:.1f} {unit}"
        if peer:
            speed += f", x{result['rate'] / peer['rate']:.2f}"
    if peer and peer["megabytes"]:
        memory += f", x{result['megabytes'] / peer['megabytes']:.2f}"
    note = result["note"] if "note" in result else f"first loss {result['losses'][0]:.4f}"
    return speed, memory, result["attention"], note


def run_all(args, inputs, table, deadline):
    # A forked process starts at once, but could not use CUDA if an import had touched it.
    context = multiprocessing.get_context("forkserver" if args.pretend else "spawn")
    os.environ["BEFORE_PRETENDING"] = _PRELOADED
    context.set_forkserver_preload(["pretend_cuda.active"])
    naming = Part(context, args.out / "device.log", name_the_gpus)
    failure = naming.wait(deadline)
    table.add("device", note=naming.last_line(), failure=failure)
    if failure:
        return
    writing = Part(context, args.out / "inputs.log", write_inputs, inputs, args.pretend)  # the tests are not timed
    try:
        tests = Part(context, args.out / "tests.log", run_tests)
        failure = tests.wait(min(deadline, time.monotonic() + TEST_SECONDS))
        table.add("gpu tests", note=tests.last_line().strip("= "), failure=failure)
        table.add("models and data", note="written", failure=writing.wait((time.monotonic() + deadline) / 2))
    finally:
        writing.stop()

    chosen = benchmarks(inputs, args.pretend)
    shares = sum(each.weight * len(each.sides) for each in chosen)
    has_bf16 = int(re.search(r"capability (\d+)", naming.last_line())[1]) >= 8
    where = ["--device", "cuda", "--precision", "bf16" if has_bf16 else "fp32"]
    for each in chosen:
        peer = None
        for number, side in enumerate(each.sides):
            log = args.out / f"{each.script}-{number}.log"
            part = Part(context, log, run_script, each.script, each.options + where, side)
            # Twice its even share of what is left: most need less, and one that hangs leaves time for the rest.
            limit = min(1, 2 * each.weight / shares) * (deadline - time.monotonic())
            shares -= each.weight
            if failure := part.wait(time.monotonic() + limit):
                table.add(each.title, side, failure=f"{failure}; see {log.name}")
                continue
            if not part.result():
                table.add(each.title, side, failure=f"no result; see {log.name}")
                continue
            table.add(each.title, side, *cells(part.result(), peer, each.unit))
            if number == 0:
                peer = part.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="for table.md and each part's log")
    parser.add_argument("--pretend", action="store_true", help="a dry run with tiny models, on the pretend GPU")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts together")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", GRAFTWORK_CACHE=f"{scratch}/cache", PYTHONUNBUFFERED="1")
        if absent := use_the_checkout(Path(scratch, "site")):
            print(f"Parts that need these will fail, as they are absent: {shlex.join(absent)}", file=sys.stderr)
        versions = ", ".join(
            f"{name} {version_of(name) or 'absent'}"
            for name in ("graftwork", "torch", "transformers", "peft", "flash-attn")
        )
        heading = f"{platform.platform()}; Python {sys.version.split()[0]}, {versions}."
        if args.pretend:
            heading += " A dry run on the pretend GPU: the numbers mean nothing."
        table = Table(args.out / "table.md", heading)
        run_all(args, Path(scratch), table, deadline)
    print(f"\nThe table and the logs are in {args.out}.", file=sys.stderr)
    return int(table.has_failure)


if __name__ == "__main__":
    sys.exit(main())
