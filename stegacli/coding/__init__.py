"""Payload framing, and the codes and transforms that carry payloads. No module here imports torch."""
