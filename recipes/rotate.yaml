# Rotation before any scheme. By itself, it writes the rotated float model.
#   run recipe=rotate model.path=MODEL
defaults:
  - base
  - override /export: hf
  - _self_

rotate:
  what: auto  # values rotates the attention values. stream also rotates the residual stream, and unties the head. auto picks whichever costs nothing.

stages:
  rotate: {_target_: stages.Rotate, needs: [calibrate], what: "${rotate.what}"}
  quantize: {needs: [rotate]}
