"""What `quantkiln verify` and `quantkiln replay` check of an output."""
