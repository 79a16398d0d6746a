"""One driver for each type of output. It runs the embedders and encodes the copy."""
