"""Predict how an optimiser will train, without running it."""

import lazy_loader

# Lazy, so that the command can configure JAX, or print its help, before JAX loads.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
