"""Importing this, before torch, makes the process believe in the device."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

import platformdirs

SOURCE = Path(__file__).with_name("native.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def library(*flags):
    recipe = SOURCE.read_text() + importlib.metadata.version("torch") + " ".join(flags)
    folder = platformdirs.user_cache_path("graftwork-tests", ensure_exists=True)
    built = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")  # tests run side by side
        subprocess.run(["g++", "-shared", "-fPIC", "-std=c++20", SOURCE, "-o", partial, *flags], check=True)
        partial.replace(built)
    return str(built)


os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # a dispatch mode holds in one thread
ctypes.CDLL(library("-DBEFORE_TORCH"), ctypes.RTLD_GLOBAL)
# These must see the real torch.cuda. transformers brings dynamo.
for name in ["transformers.modeling_utils", *os.environ.get("BEFORE_PRETENDING", "").split()]:
    importlib.import_module(name)
install = importlib.import_module("pretend_cuda.install").install
ctypes.CDLL(library(f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10"))
install()
