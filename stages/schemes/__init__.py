"""Ways to quantize weights. Each yields the same format-neutral tensor."""
