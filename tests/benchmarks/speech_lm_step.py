"""A training step of speech-lm beside transformers + PEFT: SmolLM2, 65,536 codes, LoRA 16, four sequences.

Both sides start from the same weights and train the adapter and the speech tokens' rows with fused AdamW. The
peer trains the whole embedding, as PEFT's users do, and pads. The first step warms up and gives the loss.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch

import graftwork

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = (120, 250, 380, 500)
TEXT = "The quick brown fox jumps over the lazy dog."
AROUND = 14
"""Tokens of the prompt and the end, with SmolLM2's tokenizer."""


def write_rows(folder, args):
    random = np.random.RandomState(0)
    rows = [{"text": TEXT, "codes": random.randint(args.codes, size=n - AROUND).tolist()} for n in args.lengths]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def ours(args):
    write_rows(args.folder, args)
    settings = {"adapter": "lora", "adapter.rank": 16, "task.codebook_size": args.codes}
    settings |= {"train.batch_size": 4, "train.holdout": 0}
    return harness.train(args, "speech-lm", args.folder / "rows.jsonl", settings, base=args.base)


def peer(args):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.start)
    model = AutoModelForCausalLM.from_pretrained(args.start, dtype=torch.float32, use_kernels=False)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).to(args.device).train()
    model.get_input_embeddings().requires_grad_(True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)

    form = "<|text_prompt_start|>{}<|text_prompt_end|><|speech_start|>{}<|speech_end|>"
    rows = map(json.loads, (args.start.parent / "rows.jsonl").read_text().splitlines())
    texts = [form.format(row["text"], "".join(f"<|s_{code}|>" for code in row["codes"])) for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(args.device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    spoken = (ids == tokenizer.convert_tokens_to_ids("<|speech_start|>")).cumsum(1) * mask
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(spoken > 0, -100), "use_cache": False}
    batches = [args.lengths] * (args.warm_up + args.steps)
    rate, note = harness.plain_loop(args, lambda _: model(**inputs).loss, optimizer, batches, args.precision)
    return rate, f"{note}; lengths {mask.sum(1).tolist()}"


def write_start(args):
    """The grown model before step 1, for the peer."""
    write_rows(folder := args.start.parent, args)
    settings = {"adapter": "lora", "task.codebook_size": args.codes, "train.steps": 0, "train.holdout": 0}
    settings |= {"device": "cpu", "train.precision": "fp32"}
    run = graftwork.train("speech-lm", folder / "rows.jsonl", base=args.base, out=folder / "run", settings=settings)
    run.export("transformers", args.start)


def main():
    arguments = harness.parser(__doc__, steps=1, precisions=["fp32", "bf16"])
    arguments.add_argument("--base", default=BASE)
    arguments.add_argument("--codes", type=int, default=65536)
    arguments.add_argument("--lengths", type=int, nargs=4, default=LENGTHS)
    arguments.add_argument("--start", type=Path, help=argparse.SUPPRESS)
    args = arguments.parse_args()
    if args.side == "start":
        return write_start(args)
    with tempfile.TemporaryDirectory() as folder:
        if not args.side:
            sys.argv += ["--start", f"{folder}/start"]
            # In a process of its own: on Linux a child's peak memory begins at its parent's.
            subprocess.run([sys.executable, *sys.argv, "--side", "start"], check=True)
        sides = {"transformers + PEFT": peer, "graftwork": ours}
        harness.compare(f"A speech-lm step, {args.precision}", "sequences/s", sides, args)


if __name__ == "__main__":
    main()
