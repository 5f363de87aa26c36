"""Running one layer of a model over batches."""
