"""Peak memory with large models: LoRA by `train.frozen`, and FSDP beside DDP. And what NF4 does to a model's loss.

`frozen` and `sharded` train speech-lm on a random Llama for two steps of two sequences of 64 tokens, so that weights,
not activations, fill the memory. A peak is that of a whole process: Python, loading, the steps and the checkpoint.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch

import graftwork
from graftwork.model.job import choose_device
from graftwork_scale.lazy import on_disk

FORMS = ("fp32", "bf16", "nf4")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
SETTINGS = {
    "task.codebook_size": 64,
    "train.steps": 2,
    "train.batch_size": 2,
    "train.micro_batch_size": None,
    "train.holdout": 0,
    "train.evaluate_every": 0,
    "train.log_every": 1,
    "schedule.warmup": 0,
}


def write_model(args):
    import synthetic

    synthetic.write_llama(args.base, args.size)
    return {}


def train(args, settings):
    random = np.random.RandomState(0)
    rows = [{"text": "one two", "codes": random.randint(64, size=54).tolist()} for _ in range(4)]
    (args.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = SETTINGS | settings | {"device": args.device, "train.precision": args.precision}
    run = graftwork.train(
        "speech-lm", args.folder / "rows.jsonl", base=args.base, out=args.folder / "run", settings=settings
    )
    return {"losses": [line["loss"] for line in run.metrics()]}


def train_adapter(args):
    kernels = harness.AttentionKernels.watch(args.device)
    result = train(args, {"adapter": "lora", "train.frozen": args.side})
    return result | {"megabytes": harness.peak_megabytes(args.device), "attention": kernels.summary()}


def train_on_two(args):
    result = train(args, {"train.processes": 2, "train.strategy": args.side})
    return result | {"megabytes": harness.peak_megabytes("cpu", resource.RUSAGE_CHILDREN)}


SIDES = {"model": write_model, "ddp": train_on_two, "fsdp": train_on_two} | dict.fromkeys(FORMS, train_adapter)


def in_own_process(side, *options):
    command = [sys.executable, *sys.argv, "--side", side, *options]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def compare(title, sides, size, args):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--base", args.base or folder, "--size", args.size or size]
        if not args.base:
            in_own_process("model", *options)  # on Linux, a child's peak begins at its parent's
        print(f"\n{title} ({args.base or args.size or size}, {args.device}, {args.precision})")
        first = None
        for side in sides:
            result = in_own_process(side, *options)
            first = first or result["megabytes"]
            losses = ", ".join(f"{loss:.6f}" for loss in result["losses"])
            print(
                f"  {side:<6}{result['megabytes']:7.0f} MB  x{result['megabytes'] / first:.2f}  losses {losses}",
                flush=True,
            )


def show_what_fits():
    """From shapes alone, by the count that `graftwork check` uses. Llama 3's are untied, with a large vocabulary."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8))
        count = model.num_parameters()
        inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model)
    gradients_and_adam = 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    print(f"\nLlama 3's shape ({count / 1e9:.2f} billion) with LoRA 16: weights, gradients and AdamW, no activations")
    for form in FORMS:
        needed = graftwork.component("storage", form)().size(model, model.model.layers) + gradients_and_adam
        each = needed / count
        most = 0.8 * 24 / each
        print(f"  {form:<6}{needed / 1e9:5.1f} GB  {each:.2f} bytes a parameter  {most:.1f} billion in 80% of 24 GB")


@torch.no_grad()
def show_quality(args):
    """The loss per token of the model as it is published, on the first paragraphs of English XQuAD."""
    from transformers import AutoModelForCausalLM

    from graftwork.contracts.weights import place
    from graftwork_hf import load_model, load_tokenizer, pin_revision

    base, where = (
        graftwork.Base(REAL_MODEL, pin_revision(REAL_MODEL), defer=on_disk),
        choose_device(args.device).torch_device(0),
    )
    lines = (harness.SHARED_DATA / "xquad-en/corpus.jsonl").read_text("utf-8").splitlines()[: args.paragraphs]
    tokenizer = load_tokenizer(base)
    texts = [tokenizer(json.loads(line)["text"], return_tensors="pt")["input_ids"].to(where) for line in lines]
    tokens = sum(ids.numel() - 1 for ids in texts)
    print(f"\n{REAL_MODEL} on {len(texts)} paragraphs ({tokens:,} tokens), computing in fp32")
    for form in FORMS:
        model = load_model(AutoModelForCausalLM, base).requires_grad_(False)
        graftwork.component("storage", form)().compress(model, model.model.layers, where)
        place(model, where)
        total = sum(model(ids, labels=ids, use_cache=False).loss.item() * (ids.numel() - 1) for ids in texts)
        print(f"  {form:<6}loss {total / tokens:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["frozen", "sharded", "fits", "quality"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--size", choices=["tiny", "200m", "500m", "1b"], help="instead of the part's own")
    parser.add_argument("--base", help="a Llama's folder, instead of a random one")
    parser.add_argument("--paragraphs", type=int, default=12, help="for quality")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        with tempfile.TemporaryDirectory() as folder:
            args.folder = Path(folder)
            print(json.dumps(SIDES[args.side](args)))
    elif args.part == "frozen":
        compare("LoRA 16, by the form of the frozen weights", FORMS, "500m", args)
    elif args.part == "sharded":
        if args.device != "cpu":
            parser.error("sharded measures resident memory, which says nothing of a GPU's")
        compare("Full training on two processes: the larger one", ["ddp", "fsdp"], "200m", args)
    elif args.part == "fits":
        show_what_fits()
    else:
        show_quality(args)


if __name__ == "__main__":
    main()
