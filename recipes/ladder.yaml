# The GGUF types that people download, from one walk over the model, for `quantkiln package`.
#   run recipe=ladder model.path=MODEL
defaults:
  - gguf
  - _self_

quant:
  effort: fast

export:
  imatrix: true

sweep:
  quant.type: [IQ2_M, IQ3_XXS, Q3_K_M, IQ4_XS, Q4_K_M, Q5_K_M, Q6_K, Q8_0]
