# FP8 weights per channel, with activations scaled per token when served. Needs no data.
defaults: [_solvable, _self_]
_target_: stages.Fp8
weights: channel  # One scale per channel, tensor, or block of 128 x 128.
activations: dynamic  # dynamic, or static with scales from calibration.
