"""Image input and output, including color profiles and metadata."""
