"""Every random draw of a run follows from its seed and the draw's place, so a checkpoint holds no generator."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1
