"""A short encrypted text in the low-frequency luma of every frame. This package does not import torch."""
