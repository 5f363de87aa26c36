"""Choosing an encoding for each layer, so that a checkpoint of a given size is as accurate as it can be."""
