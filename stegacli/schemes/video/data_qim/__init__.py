"""Files in an ordinary video, by quantization index modulation (QIM) of the luma cells of each frame."""
