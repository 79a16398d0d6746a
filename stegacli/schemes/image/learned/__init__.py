"""Foveated steganography as published: a learned embedder, merger and retriever."""
