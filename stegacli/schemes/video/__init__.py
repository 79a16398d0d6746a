"""Schemes that embed in the frames of an ordinary video."""
