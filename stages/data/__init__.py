"""From files and datasets to samples of token ids."""
