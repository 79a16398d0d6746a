"""A video fitted as neural networks: the networks, the layers added to their output, and the model file."""
