"""Seeds are derived from the run's seed, the step and the purpose, so a checkpoint needs no generator state."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a seed. Different parts give unrelated seeds."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def example_seed(seed: int, step: int, index: int) -> int:
    """The seed of one example in one step. It is the same in `collate` and in `loss`."""
    return derive_seed(seed, "example", step, int(index))  # a NumPy integer has another repr
