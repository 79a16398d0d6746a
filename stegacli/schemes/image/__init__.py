"""Schemes that embed a payload in an image."""
