# Rotation before any scheme. By itself, it writes the rotated float model.
#   run recipe=rotate model.path=MODEL
defaults:
  - base
  - override /export: hf
  - _self_

rotate:
  what: auto  # values, stream (which includes the values, and unties the head), or auto for whichever is free.

stages:
  rotate: {_target_: stages.Rotate, needs: [calibrate], what: "${rotate.what}"}
  quantize: {needs: [rotate]}
