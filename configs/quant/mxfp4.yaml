# FP4 in groups of 32 with power-of-two scales, solved on calibration data.
defaults: [_solvable, _self_]
_target_: stages.Mxfp4
effort: full
activations: false  # Serve with FP4 activations too.
