"""Device operations and waits for each generated token of speech-lm: a 16-layer Llama with LoRA, in bf16.

They are counted on the pretend GPU, as the difference between a long and a short generation. Views and allocations
are not counted. RMSNorm and attention count as the one kernel that each is on CUDA. Counts do not depend on the width.
"""

import importlib
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

SHORT, LONG = 15, 47


def count(run, frames):
    import torch
    from pretend_cuda.tensors import state

    with warnings.catch_warnings(record=True, action="always") as caught:
        state.launched = launched = Counter()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            (output,) = run.predict(["one two"], {"max_frames": frames})
        finally:
            state.launched = None
            torch.cuda.set_sync_debug_mode("default")
    assert output.values["frames"] == frames
    return launched.total(), sum("synchronizing" in str(warning.message) for warning in caught)


def for_each_token(run):
    count(run, SHORT)  # loads the model
    return [(long - short) / (LONG - SHORT) for long, short in zip(count(run, LONG), count(run, SHORT), strict=True)]


def train(folder):
    from jobs.speech_lm import write_base

    import graftwork

    base = write_base(folder / "base", num_hidden_layers=16, hidden_size=64, tie_word_embeddings=True)
    (folder / "rows.jsonl").write_text(json.dumps({"text": "one two", "codes": list(range(20))}))
    settings = {"adapter": "lora", "task.codebook_size": 4096, "device": "cuda", "train.holdout": 0}
    settings |= {"train.steps": 2, "optimizer.lr": 0.01, "schedule": "constant", "schedule.warmup": 0}
    return graftwork.train("speech-lm", folder / "rows.jsonl", base=base, out=folder / "run", settings=settings).path


def main():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    importlib.import_module("pretend_cuda.active")
    import graftwork

    with tempfile.TemporaryDirectory() as folder:
        path = train(Path(folder))
        logging.getLogger("graftwork").addHandler(logging.NullHandler())  # each row is cut, with a warning
        as_trained = graftwork.load(path, device="cuda")
        assert as_trained.model  # once it is loaded, `predict` uses it
        for name, run in {"as loaded for predict": graftwork.load(path, device="cuda"), "unmerged": as_trained}.items():
            print("{:<22} {:7.1f} operations, {:.3f} waits".format(name, *for_each_token(run)))


if __name__ == "__main__":
    main()
