"""One file for each verb. Each has a `main` that takes the arguments and returns the exit code."""
