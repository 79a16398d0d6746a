"""The grid of cells in which a signature is embedded."""

SIGNATURE_GRID_SIZE = 32  # cells on each side
SIGNATURE_GRID_SHAPE = (SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE)
MIN_SIGNATURE_SIDE_PIXELS = 3 * SIGNATURE_GRID_SIZE
