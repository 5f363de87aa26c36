# INT4 weights by TensorRT-LLM's rounding. Needs no data.
defaults: [w8a16, _self_]
bits: 4
