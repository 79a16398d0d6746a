"""--survive none: changes of ±1 to pixels or JPEG coefficients, which survive only exact copying."""
