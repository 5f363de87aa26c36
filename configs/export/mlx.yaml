# A folder for mlx-lm and mlx-vlm. Holds quant=mlx, MXFP4, and symmetric integer weights whose group size is a multiple of 32.
_target_: stages.MlxFolder
max_shard_gb: 5
vision: true  # Keep a vision model's image encoder (its tower), in floats, for mlx-vlm.
