"""The embedding schemes, their protocols and their registry."""
