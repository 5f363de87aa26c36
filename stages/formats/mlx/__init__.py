"""The folder that mlx-lm loads: a language model under its own names, with its experts stacked."""
