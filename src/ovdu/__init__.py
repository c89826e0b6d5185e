"""Make a vision-language model stop recognising a visual domain, and audit how deep the forgetting goes.

The names in `__init__.pyi` and in `ovdu.methods` are the public interface. Every other module may change.
"""

import lazy_loader

# Imported on first use: torch takes seconds, and `ovdu --help` must not wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
