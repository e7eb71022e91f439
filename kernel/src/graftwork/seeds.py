"""Every random draw of a run follows from its seed and the draw's place, so a checkpoint holds no generator."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def example_seed(seed: int, step: int, index: int) -> int:
    """Of one example in one step: the same in `collate` and in `loss`."""
    return derive_seed(seed, "example", step, int(index))  # a NumPy integer has another repr
