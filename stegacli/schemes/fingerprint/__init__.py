"""Non-blind fingerprinting: each copy gets its own pattern, which is detected with the copy's receipt.

A reference is a downscaled, unmarked copy of the source. A suspect is an image or a video to be traced.
This package must not import torch.
"""

SCHEME_NAME = "fingerprint"
