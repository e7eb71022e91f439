import importlib
import sys
from pathlib import Path

import pytest

sys.path[0] = str(Path(__file__).parents[1])
importlib.import_module("pretend_cuda.active")
sys.exit(pytest.main(sys.argv[1:]))
