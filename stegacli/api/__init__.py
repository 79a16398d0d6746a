"""The public functions: each validates its arguments, runs the pipeline and builds a typed result."""
