# A folder for mlx-lm, on Apple silicon, solved on calibration data.
#   run recipe=mlx model.path=MODEL
defaults:
  - base
  - override /quant: mlx
  - override /export: mlx
  - _self_
