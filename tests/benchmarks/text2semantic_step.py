"""A training step of `text2semantic` beside transformers' Llama, padded: same weights, batches and loss.

A single stack over four codebooks, without dropout, since that is what the peer can be.
"""

import harness
import torch
import torch.nn.functional as F
from padded_llama import llama_like
from torch.nn.utils.rnn import pad_sequence

SAME = {"task.fast_layers": 0, "task.dropout": 0, "task.takes": 1, "train.holdout": 0, "train.average": None}
JOBS = {
    "digits": (harness.SHARED_DATA / "digits/train.txt", SAME),
    "ljspeech": (
        harness.SHARED_DATA / "ljspeech-sample",
        SAME | {"task.width": 512, "task.layers": 6, "task.heads": 8, "task.feed_forward": 1536, "train.batch_size": 8},
    ),
}
"""The preset `small` on single words, and a model of 22 million parameters on sentences."""


def job(args):
    data, settings = JOBS[args.job]
    return args.data or data, settings


def theirs(args):
    run, batches = harness.untrained(args, "text2semantic", *job(args), preset="small")
    model, layout = run.model, run.task.layout
    model.slow = llama = llama_like(model).model.train()

    def loss(items):
        rows = [torch.from_numpy(layout.columns(i["prompt"], i["codes"][:, 0].astype(int), ended=True)) for i in items]
        columns = pad_sequence(rows, batch_first=True).to(args.device)  # [B, T, 1 + K]
        places = torch.arange(1, columns.shape[1])
        real = (places < torch.tensor([len(row) for row in rows])[:, None]).to(args.device)
        spoken = real & (places >= torch.tensor([len(item["prompt"]) for item in items])[:, None]).to(args.device)
        tokens, codes = columns[:, :-1, 0], columns[:, :-1, 1:]
        offsets = torch.arange(model.codebooks, device=args.device) * model.values
        states = model.embeddings(tokens) + (model.codebook_embeddings(codes + offsets) * (codes > 0)[..., None]).sum(2)
        if model.speakers is not None:
            states = states + model.speakers(torch.tensor([[i["speaker"] + 1] for i in items], device=args.device))
        states = llama(inputs_embeds=states, attention_mask=real, use_cache=False)[0].flatten(0, 1)
        labels = columns[:, 1:].where(spoken[..., None], -100).flatten(0, 1).unbind(1)
        heads = [model.output, *model.codebook_outputs]
        token, *books = (F.cross_entropy(head(states), own) for head, own in zip(heads, labels, strict=True))
        return token + sum(books) / len(books)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    rate, note = harness.plain_loop(args, loss, optimizer, batches, args.precision)
    return rate, f"{note}; {harness.padding(batches, lambda i: len(i['prompt']) + len(i['codes'])):.0%} is padding"


def ours(args):
    return harness.train(args, "text2semantic", *job(args), preset="small")


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=3, precisions=["fp32", "bf16"])
    parser.add_argument("--job", default="ljspeech", choices=JOBS)
    parser.add_argument("--data", help="instead of the job's own")
    args = parser.parse_args()
    sides = {"transformers": theirs, "graftwork": ours}
    harness.compare(f"A text2semantic step on {args.job}, {args.precision}", "clips/s", sides, args)
