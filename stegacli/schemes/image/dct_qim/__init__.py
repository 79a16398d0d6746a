"""--survive jpeg: quantization index modulation (QIM) that survives recompression and resizing."""
