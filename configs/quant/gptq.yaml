# Integer weights, solved on calibration data.
defaults: [_solvable, _self_]
_target_: stages.Gptq
effort: full
bits: 4  # 2, 3, 4 or 8.
group_size: 128  # Inputs that share a scale. null or -1 is one scale per channel.
symmetric: true  # false adds zero points.
desc_act: false  # Groups follow the order of importance, with a g_idx that few engines still load.
head: false  # Quantize the head too, which unties it.
rules: []  # Other bits or group_size for some layers, such as [{match: "*down_proj", bits: 8}].
negative_scales: false  # A little more accurate, but breaks vLLM's Marlin path with INT8 activations.
scale_precision: portable  # portable (exact in float16 and bfloat16), float16, bfloat16 or float32.
zero_range: v1  # v1 keeps zero points above 0, as GPTQ v1 files need. full allows 0.
