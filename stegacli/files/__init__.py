"""File handling: inputs, outputs, and the container format of stored files."""
