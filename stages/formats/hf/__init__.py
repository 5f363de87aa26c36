"""Hugging Face folders, which the engine splits across ranks itself."""
