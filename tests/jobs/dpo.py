"""A tiny random chat model, on pairs of answers."""

from dataclasses import replace

from jobs import chat
from tiny_chat import write_rows


def job(folder):
    rows = [{"prompt": f"After {n}?", "chosen": f"{n + 1}!", "rejected": "no" * (1 + n % 4)} for n in range(30)]
    return replace(chat.job(folder), data=write_rows(folder / "pairs.jsonl", rows))
