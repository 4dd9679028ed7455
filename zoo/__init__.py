"""Readable PyTorch reference modules for language, decision and speech models."""

import lazy_loader

__version__ = "0.1.0"

# `__init__.pyi` lists the names. Each is imported on first use, so that `refzoo --help` does not wait for torch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# These two have an `__all__` of their own, and `import *` must not put them over a user's variables.
__all__ = [name for name in _names if name not in ("models", "ops")]
