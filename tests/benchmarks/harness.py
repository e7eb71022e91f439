"""Side-by-side timing. Each side runs in a process of its own, in turns, so drift and memory are compared fairly."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import torch

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments.add_argument("--rounds", type=int, default=2)
    arguments.add_argument("--side", help=argparse.SUPPRESS)
    return arguments


def peak_megabytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def compare(title, unit, sides, args):
    """`sides` maps names to functions of `args`, the peer first. Each returns a rate in `unit`, or (rate, note)."""
    if args.side:
        result = sides[args.side](args)
        rate, note = result if isinstance(result, tuple) else (result, "")
        print(json.dumps({"rate": rate, "note": note, "megabytes": peak_megabytes(args.device)}))
        return
    results = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name in sides:
            done = subprocess.run([sys.executable, *sys.argv, "--side", name], capture_output=True, text=True)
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
            line += f"  speed x{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f"  memory x{peak / max(r['megabytes'] for r in peer):.2f}"
        print(f"{line}  {rounds[-1]['note']}".rstrip())
