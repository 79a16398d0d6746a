"""The shared training loop, with its optimizers, devices, checkpoints and storage precisions."""
