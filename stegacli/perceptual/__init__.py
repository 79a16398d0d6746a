"""A model of how visible a change to an image is, and a solver for the least visible perturbation."""
