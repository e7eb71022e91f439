"""A LoRA step of chat beside TRL's SFTTrainer: SmolLM2, rank 16 on every linear layer, eight conversations.

Every step takes the same conversations. Their answers' lengths are the quantiles of a log-normal distribution, as in
instruction data; with `--spread 0` all are equally long, and TRL pads nothing. TRL has its defaults, but for
`gradient_checkpointing=False` and the precision. The rows are prompts and completions, so that both sides learn only
the answers. TRL also learns the line break after the token that ends each, so its first loss differs a little.
"""

import itertools
import json
import math
from statistics import NormalDist

import harness
import torch

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, RANK = 8, 16
SENTENCE = "the old ferry leaves at noon and crosses the wide river to a town where people sell fruit"


def rows(args):
    def message(role, start, words):
        text = " ".join(itertools.islice(itertools.cycle(SENTENCE.split()), start, start + words))
        return [{"role": role, "content": text}]

    quantiles = [NormalDist().inv_cdf((number + 0.5) / BATCH) for number in range(BATCH)]
    lengths = [round(args.words * math.exp(args.spread * quantile)) for quantile in quantiles]
    return [
        {"prompt": message("user", number, 20), "completion": message("assistant", number, words)}
        for number, words in enumerate(lengths)
    ]


def ours(args):
    data = args.folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows(args)))
    settings = {"adapter.rank": RANK, "train.batch_size": BATCH, "train.holdout": 0}
    return harness.train(args, "chat", data, settings, base=args.base)


def trl(args, packing=False):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends = []

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(harness.clock())

    config = SFTConfig(
        args.folder,
        max_steps=args.warm_up + args.steps,
        gradient_checkpointing=False,
        bf16=args.precision == "bf16",
        use_cpu=args.device == "cpu",
        packing=packing,
        logging_first_step=True,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(args.base, dtype=torch.float32, use_kernels=False),
        config,
        train_dataset=Dataset.from_list(rows(args)),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[Timer()],
    )
    trainer.train()
    first = trainer.state.log_history[0]
    places = next(iter(trainer.get_train_dataloader()))["input_ids"].numel()
    note = f"first loss {first['loss']:.4f}; {first['num_tokens']:.0f} tokens in {places} places"
    return BATCH * args.steps / (ends[-1] - ends[args.warm_up - 1]), note


def main():
    arguments = harness.parser(__doc__, steps=1, precisions=["fp32", "bf16"])
    arguments.add_argument("--base", default=BASE)
    arguments.add_argument("--words", type=int, default=50, help="in the median answer")
    arguments.add_argument("--spread", type=float, default=0.8, help="the standard deviation of its logarithm")
    arguments.set_defaults(rounds=2)
    args = arguments.parse_args()
    sides = {"TRL": trl, "TRL with packing": lambda args: trl(args, packing=True), "graftwork": ours}
    harness.compare(f"A chat step with LoRA, {args.precision}", "conversations/s", sides, args)


if __name__ == "__main__":
    main()
