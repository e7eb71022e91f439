"""A tiny random chat model, on short conversations."""

from tiny_chat import turns, write_chat_base, write_rows

from graftwork import Sample

SETTINGS = {"task.max_length": 48, "schedule.warmup": 0, "optimizer.lr": 1e-2, "train.batch_size": 6}
ROWS = [{"text": "What follows 7?"}, {"text": "And what after 120?"}]


def job(folder):
    rows = [{"messages": turns(f"After {number}?", "y" * (number % 5) + str(number + 1))} for number in range(30)]
    data = write_rows(folder / "chats.jsonl", rows)
    return Sample(data, base=str(write_chat_base(folder / "base")), settings=SETTINGS, rows=ROWS)
