# Integer weights, solved on calibration data.
defaults: [_solvable, _self_]
_target_: stages.Gptq
effort: full
bits: 4  # From 2 to 8. export=gptq holds 2, 3, 4 and 8.
group_size: auto  # The number of input channels that share a scale. auto is the largest of 128, 64 and 32 that suits the model, the parallel layout and the engine. null or -1 is one scale per output channel.
symmetric: true  # false adds zero points.
desc_act: false  # Group the input channels in order of importance. This needs a g_idx tensor, which few engines still load.
head: false  # Quantize the head too. A head that is tied to the embedding becomes a separate tensor.
embedding: null  # Bits for the embedding, from 2 to 8. null leaves it float. Few engines load a quantized embedding.
rotate: null  # What to rotate: none, values, stream or auto. values rotates the attention values. stream also rotates the residual stream, and unties the head. auto picks only a rotation that costs nothing. At quant.effort=best, null means auto. At other efforts, null means none.
rules: []  # Other bits, group_size or symmetric for some layers, such as [{match: "*down_proj", bits: 8}].
negative_scales: null  # Allow negative scales. They are more accurate, but break vLLM's Marlin kernels with INT8 activations. null allows them only at quant.effort=best with 2 or 3 bits, which those kernels do not support anyway.
scale_precision: portable  # portable (exact in float16 and bfloat16), float16, bfloat16 or float32.
zero_range: v1  # v1 keeps zero points above 0, as GPTQ v1 files need. full allows 0.
