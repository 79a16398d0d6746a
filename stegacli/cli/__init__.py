"""The command-line interface, which is the only code that prints."""
