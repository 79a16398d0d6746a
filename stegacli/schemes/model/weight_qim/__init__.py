"""Lossless attachments in the weights of a model, by quantization index modulation (QIM)."""
