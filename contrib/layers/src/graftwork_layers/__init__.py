"""Building blocks for models.

The names in `__init__.pyi` are the public ones. Each is imported on first use, so that finding this plugin
loads no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
