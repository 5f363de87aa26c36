# Integer weights, solved on calibration data.
defaults: [_solvable, _self_]
_target_: stages.Gptq
effort: full
bits: 4  # From 2 to 8. export=gptq holds 2, 3, 4 and 8.
group_size: auto  # Inputs that share a scale. auto is the largest of 128, 64 and 32 that the model, the layout and the engine take. null or -1 is one scale per channel.
symmetric: true  # false adds zero points.
desc_act: false  # Groups follow the order of importance, with a g_idx that few engines still load.
head: false  # Quantize the head too, which unties it.
embedding: null  # Bits for the embedding, from 2 to 8. null leaves it float. Few engines load it.
rotate: null  # What to rotate: none, values, stream or auto. stream rotates the residual stream and the attention values, and unties the head. auto takes only a rotation that costs nothing. null means auto at effort best, and none otherwise.
rules: []  # Other bits, group_size or symmetric for some layers, such as [{match: "*down_proj", bits: 8}].
negative_scales: null  # Negative scales are more accurate, but break vLLM's Marlin path with INT8 activations. null allows them only at effort best with 2 or 3 bits, since that path does not support those widths.
scale_precision: portable  # portable (exact in float16 and bfloat16), float16, bfloat16 or float32.
zero_range: v1  # v1 keeps zero points above 0, as GPTQ v1 files need. full allows 0.
