# FP4 in groups of 16 with FP8 scales, solved on calibration data.
defaults: [_solvable, _self_]
_target_: stages.Nvfp4
effort: full
activations: true  # Serve with FP4 activations too.
