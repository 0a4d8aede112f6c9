"""Learn how images transform from noise alone, then align and recognise real ones."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so `--help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
