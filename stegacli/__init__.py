"""Neural steganography for videos and photos."""

import lazy_loader

# __init__.pyi lists the names. Each is imported on first use, so that --help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
