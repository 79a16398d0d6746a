"""The covert suite: how well a steganalyser without the key distinguishes stego images from covers."""
