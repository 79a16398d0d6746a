"""Video input and output. Frames are decoded as a player displays them."""
