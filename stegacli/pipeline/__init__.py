"""Embedding, extraction, verification and inspection, each written once for every carrier and scheme."""
