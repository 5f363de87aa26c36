# A folder for mlx-lm. Holds quant=mlx, MXFP4, and symmetric integer weights in groups of 32 or a multiple.
_target_: stages.MlxFolder
max_shard_gb: 5
