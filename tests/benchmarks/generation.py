"""Tokens a second beside transformers' `generate`, on the same untrained weights and with the same sampling.

Ours is timed in fp32, where it gives the same tokens as transformers, and with `--precision int8`.
All sides run in one process and take turns, so this says nothing of memory.
"""

import functools
import json
import logging
import random
import tempfile
from pathlib import Path

import harness
import torch
from padded_llama import llama_like
from speech_lm_step import BASE

import graftwork

CODES, TOKENS, TEXT = 4096, 48, "The quick brown fox jumps over the lazy dog."
LLAMA = {"task.codebooks": 0, "task.width": 512, "task.layers": 6, "task.heads": 8, "task.dropout": 0}
SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.2}


def ours(run, rows):
    outputs = run.predict([TEXT] * rows, SAMPLING | {"max_frames": TOKENS})
    return sum(output.values["frames"] for output in outputs)


def theirs(model, prompt, rows):
    ids = torch.from_numpy(prompt).to(model.device).repeat(rows, 1)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    said = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, **lengths, **SAMPLING)
    return said.numel() - ids.numel()


def rate(generate, rows):
    began = harness.clock()
    return generate(rows) / (harness.clock() - began)


def measure(task, run, peer, args):
    runs = {name: graftwork.load(run.path, device=args.device, precision=name) for name in args.precisions}
    sides = [functools.partial(theirs, peer.eval(), run.task.prompt(TEXT, ""))]
    sides += [functools.partial(ours, each) for each in runs.values()]
    for generate in sides:
        generate(1)
    for rows in (1, 16):
        rounds = [[rate(generate, rows) for generate in sides] for _ in range(args.rounds)]
        for side, name in enumerate(runs, start=1):
            rates, ratios = [each[side] for each in rounds], [each[side] / each[0] for each in rounds]
            speeds = f"{harness.spread(rates, 0):>22} tokens/s  speed x{harness.spread(ratios)}"
            print(f"  {task:<14} {name:<5} batch {rows:<3}{speeds}", flush=True)


if __name__ == "__main__":
    arguments = harness.parser(__doc__)
    arguments.add_argument("--precisions", nargs="+", help="ours. Default: fp32, and int8 on a CPU")
    arguments.add_argument("--lora", action="store_true", help="speech-lm has an adapter, which the peer has merged")
    args = arguments.parse_args()
    args.precisions = args.precisions or (["fp32", "int8"] if args.device == "cpu" else ["fp32"])
    logging.getLogger("graftwork").addHandler(logging.NullHandler())  # each row is cut, with a warning
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "rows.jsonl"
        data.write_text(json.dumps({"text": TEXT, "codes": random.choices(range(CODES), k=50)}))
        settings = {"task.codebook_size": CODES, "train.steps": 0, "train.holdout": 0, "device": args.device}
        print(f"\nGenerating {TOKENS} tokens a row ({args.device}, {torch.get_num_threads()} threads)")
        run = graftwork.train("text2semantic", data, out=f"{name}/llama", settings=settings | LLAMA)
        measure("text2semantic", run, llama_like(run.model), args)
        if args.lora:
            settings["adapter"] = "lora"
        run = graftwork.train("speech-lm", data, base=BASE, out=f"{name}/lm", settings=settings)
        peer = run.merged().to(args.device)
        peer.config._attn_implementation = "sdpa"
        measure("speech-lm", run, peer, args)
