"""Access to the quantized DCT coefficients of a JPEG, so that it can be modified without recompression."""
