"""Image and video input and output. No other package imports Pillow or PyAV."""
