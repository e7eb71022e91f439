"""Tokens a second at batch 1 from a causal model with LoRA, beside transformers' `generate` with the adapter merged."""

import json

import harness
import torch

import graftwork
import graftwork_hf

PROMPT = list(range(10, 42))


def timed(args, generate):
    generate(4)
    harness.clock()
    generate(args.tokens)  # compiles, where that is asked for
    began = harness.clock()
    generate(args.tokens)
    return args.tokens / (harness.clock() - began)


def peer(args):
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.base, dtype=dtype, use_kernels=False).to(args.device)
    ids = torch.tensor([PROMPT], device=args.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    return timed(args, lambda count: model.generate(ids, min_new_tokens=count, max_new_tokens=count, **options))


def ours(args, compile=False):
    (args.folder / "rows.jsonl").write_text(json.dumps({"text": "one", "codes": [1, 2, 3]}))
    settings = {"adapter": "lora", "task.codebook_size": 4, "train.steps": 0, "train.holdout": 0}
    settings |= {"device": args.device, "train.precision": args.precision}
    run = graftwork.train(
        "speech-lm", args.folder / "rows.jsonl", base=args.base, out=args.folder / "run", settings=settings
    )
    model, options = run.predictor, graftwork_hf.SamplingOptions(compile=compile)
    with run.inferring():
        return timed(args, lambda count: graftwork_hf.generate(model, [PROMPT], count, options, ends=[]))


if __name__ == "__main__":
    arguments = harness.parser(__doc__)
    arguments.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    arguments.add_argument("--tokens", type=int, default=64)
    sides = {"transformers": peer, "graftwork": ours, "graftwork, compiled": lambda args: ours(args, compile=True)}
    harness.compare("Generation", "tokens/s", sides, arguments.parse_args())
