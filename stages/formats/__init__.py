"""One module or folder for each on-disk format, its writer beside its reader."""
