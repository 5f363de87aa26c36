"""Finding and reading stored tensors: safetensors, pickles, the Hub, adapters."""
