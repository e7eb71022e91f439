"""Faster equals of what torch does on a CPU, for every task at once."""

import os


def is_wanted() -> bool:
    return os.environ.get("GRAFTWORK_PLAIN_KERNELS") != "1"
