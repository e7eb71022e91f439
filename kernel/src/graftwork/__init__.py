"""graftwork: a training framework in which everything trainable is a plugin.

The names in `__init__.pyi` are the whole public interface, with `graftwork.testing`. Each is imported on first
use, so that importing this package loads no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
