# FP8 weights in blocks of 128 x 128, with dynamic activations. Needs no data.
defaults: [fp8_dynamic, _self_]
weights: block
