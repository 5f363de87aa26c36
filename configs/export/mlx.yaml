# A folder for mlx-lm and mlx-vlm. Holds quant=mlx, MXFP4, and symmetric integer weights in groups of 32 or a multiple.
_target_: stages.MlxFolder
max_shard_gb: 5
vision: true  # Keep a vision model's tower, in floats, for mlx-vlm.
