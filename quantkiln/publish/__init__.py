"""What `quantkiln package` makes of an output."""
