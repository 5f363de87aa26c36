# INT8 weights by TensorRT-LLM's rounding. Needs no data.
_target_: stages.WeightOnly
bits: 8  # 8 or 4.
group_size: null  # The number of input channels that share a scale. null is one scale per output channel.
exclude: []  # Globs of layers to leave float. Routers and the head always stay float.
rules: []  # Other settings for some layers, such as [{match: "*down_proj", bits: 8}].
