"""Benchmarks of stegacli, the published methods and third-party tools."""
