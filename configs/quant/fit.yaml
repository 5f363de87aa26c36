# For recipe=fit, which chooses the bits, the groups and the rules itself.
defaults: [_solvable, _self_]
_target_: stages.Fitted
effort: best
rotate: null  # The same as quant.rotate with quant=gptq. With auto, recipe=fit also unties the head if the gain from rotating the residual stream is worth the extra size.
