"""The English sentences that a teacher says, made from the patterns and words in english.toml."""

from __future__ import annotations

import itertools
import random
import re
import tomllib
from collections.abc import Iterator
from importlib import resources

COUNT = 1000


def english_sentences() -> list[str]:
    """The result is deterministic. Every word of a list is used before any is repeated."""
    content = tomllib.loads(resources.files(__package__).joinpath("english.toml").read_text(encoding="utf-8"))
    generator = random.Random(0)
    supplies = {kind: _shuffled_forever(words, generator) for kind, words in content["words"].items()}
    patterns = itertools.cycle(content["patterns"].strip().splitlines())
    sentences = []
    for pattern in itertools.islice(patterns, COUNT):
        sentence = re.sub(r"\{(\w+)\}", lambda slot: next(supplies[slot[1]]), pattern)
        sentence = re.sub(r"\b([Aa]) (?=[aeio]|u(?!ni|se)|hon)", r"\1n ", sentence)
        sentences.append(sentence[0].upper() + sentence[1:])
    return sentences


def _shuffled_forever(listed: str, generator: random.Random) -> Iterator[str]:
    words = [word.strip() for word in listed.split(",")]
    while True:
        yield from sorted(words, key=lambda _: generator.random())  # `shuffle` may change between Python versions
