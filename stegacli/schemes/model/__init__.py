"""Schemes that embed in a NeRV model."""
