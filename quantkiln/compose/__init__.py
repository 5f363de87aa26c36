"""From files and overrides to a job, through Hydra."""
