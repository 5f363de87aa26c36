# INT8 KV-cache scales, from the K and V that are really cached.
dtype: int8  # int8 or fp8.
per_rank: false  # Give each rank a scale for its own heads. With false, all ranks share one scale per layer.
