# INT8 weights per channel, with INT8 activations scaled per token when served.
defaults: [_solvable, _self_]
_target_: stages.W8A8
