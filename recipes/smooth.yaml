# SmoothQuant before any scheme. By itself, it writes the smoothed float model.
#   run recipe=smooth model.path=MODEL
defaults:
  - base
  - override /export: hf
  - _self_

smooth:
  alpha: 0.5  # From 0 to 1: how much of the activations' range moves into the weights.

stages:
  smooth: {_target_: stages.Smooth, needs: [calibrate], alpha: "${smooth.alpha}"}
  quantize: {needs: [smooth]}
