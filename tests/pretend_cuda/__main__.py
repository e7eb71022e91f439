import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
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


def main():
    sys.path[0] = str(SOURCE.parents[1])
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # a dispatch mode holds in one thread
    ctypes.CDLL(library("-DBEFORE_TORCH"), ctypes.RTLD_GLOBAL)

    import pytest
    import transformers.modeling_utils  # noqa: F401  it brings dynamo, which must see the real torch.cuda
    from pretend_cuda.install import install

    ctypes.CDLL(library(f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10"))
    install()
    return pytest.main(sys.argv[1:])


sys.exit(main())
