"""Verify causal claims about neural networks.

Names load on first use, so that the pytest plugin costs an unrelated test run nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
