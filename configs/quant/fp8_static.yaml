# FP8 weights and activations per tensor, calibrated.
defaults: [fp8_dynamic, _self_]
weights: tensor
activations: static
