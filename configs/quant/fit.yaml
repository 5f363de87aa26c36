# For recipe=fit, which chooses the bits, the groups and the rules itself.
defaults: [_solvable, _self_]
_target_: stages.Fitted
effort: best
rotate: null  # As for quant=gptq. With auto, the budget also unties the head if a rotated stream pays for that.
