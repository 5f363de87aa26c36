# Activation statistics, in the four .pth files of Aphrodite and LMDeploy.
#   run recipe=calibration_stats model.path=MODEL data=c4
defaults:
  - base
  - _self_

stages:
  calibrate: {usual_seq_len: 2048}
  quantize: null
  shard: null
  export: null
  evaluate: null
  save: {_target_: stages.SaveStatistics, needs: [calibrate]}
