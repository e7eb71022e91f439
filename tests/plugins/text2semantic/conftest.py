import json

import pytest

import graftwork


def spell(text, codebooks):
    """Codes that follow from the text: two frames a letter."""
    return [[(ord(letter) + k + half) % 8 for letter in text for half in (0, 3)] for k in range(codebooks)]


@pytest.fixture
def write_codes(tmp_path):
    """A corpus of ready codes below 8. Returns its path, and the codes by text."""

    def write(codebooks=2, texts=("ab", "ba", "cab", "c", "bbca", "ac"), **fields):
        codes = {text: spell(text, codebooks) for text in texts}
        rows = [json.dumps({"text": text, "codes": own, **fields}) for text, own in codes.items()]
        (path := tmp_path / f"codes-{len(list(tmp_path.iterdir()))}.jsonl").write_text("\n".join(rows))
        return path, codes

    return write


@pytest.fixture
def train(tmp_path):
    """`train(task, data, settings, base=...)`, without validation unless the settings ask for it."""

    def run(task, data, settings, **options):
        quiet = {"train.holdout": 0, "train.precision": "fp32", "schedule": "constant", "schedule.warmup": 0}
        out = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        return graftwork.train(task, data, out=out, settings=quiet | settings, **options)

    return run
