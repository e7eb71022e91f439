"""Side-by-side timing. Each side runs in a process of its own, in turns, so drift and memory are compared fairly."""

import argparse
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import graftwork
from graftwork import host
from graftwork.model.job import choose_device
from graftwork.prepared.batches import Plan
from graftwork.registry import Plugin, get_registry

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
host.is_ours = True  # a benchmark stands for the command line, which may tune its own heap


def parser(description, steps=None, precisions=()):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--side", help=argparse.SUPPRESS)
    if steps:
        arguments.add_argument("--steps", type=int, default=steps, help="timed steps")
        arguments.add_argument("--warm-up", type=int, default=1, help="steps before those")
        arguments.add_argument("--precision", default=precisions[0], choices=precisions)
        help = "for graftwork's side, and for the run from which a peer takes its batches"
        arguments.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help)
    return arguments


def peak_megabytes(device, whose=resource.RUSAGE_SELF):
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(whose).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


class AttentionKernels(TorchDispatchMode):
    """Counts the calls of each attention kernel on the GPU, until the clock is first read, which is after step 1."""

    watching = None

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    @classmethod
    def watch(cls, device):
        kernels = cls()
        cls.watching = kernels.__enter__() if device == "cuda" else None
        return kernels

    def summary(self):
        clock()
        return ", ".join(f"{name} x{calls}" for name, calls in self.calls.most_common())

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__.lstrip("_")
        if arguments and getattr(arguments[0], "is_cuda", False) and "backward" not in name:
            if "attention" in name or "flash" in name:
                self.calls[name.replace("scaled_dot_product", "sdpa").removesuffix("_forward")] += 1
            elif name in ("safe_softmax", "softmax") and arguments[0].ndim == 4:
                self.calls["plain formula"] += 1
        return function(*arguments, **keywords or {})


def clock():
    if AttentionKernels.watching:
        AttentionKernels.watching = AttentionKernels.watching.__exit__(None, None, None)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(title, unit, sides, args):
    """`sides` maps names to functions of `args`, the peer first. Each returns a rate in `unit`, or (rate, note)."""
    if args.side:
        with tempfile.TemporaryDirectory() as folder:
            args.folder, kernels = Path(folder), AttentionKernels.watch(args.device)
            result = sides[args.side](args)
        rate, note = result if isinstance(result, tuple) else (result, "")
        attention = kernels.summary()
        print(
            json.dumps({"rate": rate, "note": note, "megabytes": peak_megabytes(args.device), "attention": attention})
        )
        return
    results = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name in sides:
            # A peer that gets its data or weights through graftwork must not get its tuning of the process too.
            plain = {} if name.startswith("graftwork") else {"GRAFTWORK_PLAIN_KERNELS": "1"}
            command = [sys.executable, *sys.argv, "--side", name]
            done = subprocess.run(command, capture_output=True, text=True, env=os.environ | plain)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr}")
            results[name].append(json.loads(done.stdout.splitlines()[-1]))
    print(f"\n{title} ({args.device}, {torch.get_num_threads()} threads, {args.rounds} rounds)")
    peer = next(iter(results.values()))
    for name, rounds in results.items():
        rate, peak = statistics.median(r["rate"] for r in rounds), max(r["megabytes"] for r in rounds)
        line = f"  {name:<24}{rate:9.3f} {unit}  {peak:6.0f} MB"
        if rounds is not peer:
            ratios = [ours["rate"] / theirs["rate"] for ours, theirs in zip(rounds, peer, strict=True)]
            line += f"  speed x{spread(ratios)}  memory x{peak / max(r['megabytes'] for r in peer):.2f}"
        print(line, *(f"\n      {note}" for note in dict.fromkeys(r["note"] for r in rounds) if note), flush=True)


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def observe(function):
    """Have `function(event)` called in every later run of this process."""
    plugin = types.ModuleType(f"observer_{id(function)}")
    plugin.graftwork_event = graftwork.hookimpl(lambda event: function(event))
    get_registry().add(Plugin(plugin.__name__, __file__, "", plugin), {})


def train(args, task, data, settings, **options):
    """graftwork's side, as users run it: examples a second, and a note with our share of the matrix-product rate."""
    products, ends = Products(), []

    def watch(event):
        if event.kind == "started":
            products.__enter__()
        elif event.kind == "stepped":
            if event.step == 1:
                products.__exit__(None, None, None)
            ends.append((clock(), event.values["examples"]))

    observe(watch)
    settings = settings | {"train.steps": args.warm_up + args.steps, "train.precision": args.precision}
    settings |= {"device": args.device, "train.log_every": 1, "train.evaluate_every": 0}
    settings |= dict(text.split("=", 1) for text in args.set)
    run = graftwork.train(task, data, out=args.folder / "timed", settings=settings, **options)
    (began, before), (ended, after) = ends[args.warm_up - 1], ends[-1]
    rate, best = (after - before) / (ended - began), product_rate(args.device, args.precision)
    reached = products.operations / ends[0][1] * rate
    return rate, (
        f"first loss {next(iter(run.metrics()))['loss']:.4f}; {reached / 1e9:.0f} GFLOP/s, "
        f"{reached / best:.0%} of the {best / 1e9:.0f} that bare products reach"
    )


def untrained(args, task, data, settings, **options):
    """For a peer: the run before step 1, and the items of each batch that `train` takes."""
    settings = settings | {"train.steps": 0, "train.evaluate_every": 0, "device": args.device}
    settings |= dict(text.split("=", 1) for text in args.set)
    run = graftwork.train(task, data, out=args.folder / "start", settings=settings, **options)
    dataset, stored = run.dataset(data, "train"), run.manifest()["settings"]["train"]
    plan = Plan(run.task.lengths(dataset), stored["batch_size"], stored["seed"])
    return run, [[dataset[index] for index in plan.batch(step)] for step in range(args.warm_up + args.steps)]


def plain_loop(args, loss_of, optimizer, batches, precision):
    """A peer's side: examples a second, and the first loss."""
    ends, losses = [], []
    for batch in batches:
        with torch.autocast(args.device, torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(clock())
    rate = sum(map(len, batches[args.warm_up :])) / (ends[-1] - ends[args.warm_up - 1])
    return rate, f"first loss {losses[0]:.4f}"


def padding(batches, length):
    real = sum(length(item) for batch in batches for item in batch)
    return 1 - real / sum(len(batch) * max(map(length, batch)) for batch in batches)


class Products(TorchDispatchMode):
    """Counts the floating-point operations of matrix products, attention's included."""

    operations = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result, name = function(*arguments, **keywords or {}), function.overloadpacket
        if "attention_for_cpu" in str(name):
            backward = "backward" in str(name)
            query, key = arguments[backward : backward + 2]
            self.operations += (10 if backward else 4) * query.numel() * key.shape[2]
        elif "_linear_pointwise" in str(name):
            self.operations += 2 * arguments[0].numel() * len(arguments[1])
        elif name in flop_registry:
            with contextlib.suppress(AssertionError, RuntimeError, TypeError, ValueError):  # some refuse grouped heads
                self.operations += flop_registry[name](*arguments, **keywords or {}, out_val=result)
        return result


def product_rate(name, precision):
    """Operations a second in a second of large products, by the kernel that training uses."""
    device = choose_device(name)
    precision = device.precisions()[0] if precision == "auto" else precision
    dtype, scale = (
        {"fp32": torch.float32, "bf16": torch.bfloat16}[precision],
        1 if name == "cpu" or "pretend_cuda.active" in sys.modules else 8,
    )
    rows = torch.randn(scale * 2048, scale * 384, dtype=dtype, device=name)
    layer = torch.nn.Linear(scale * 384, scale * 1536, bias=False, dtype=dtype, device=name)
    with device.session(0, 1, precision), torch.no_grad():
        device.tune(layer)
        layer(rows)
        began, count = clock(), 0
        while clock() - began < 1:
            layer(rows)
            count += 1
        return count * 2 * rows.numel() * layer.out_features / (clock() - began)
