"""Changes of the weights that leave the function of the float model alone."""
