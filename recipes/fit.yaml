# The most accurate checkpoint under a size, or the smallest under a KL, as compressed_tensors, or with export=gguf or export=mlx.
#   run recipe=fit model.path=MODEL budget.bits=6
defaults:
  - base
  - override /quant: fit
  - override /export: compressed_tensors
  - _self_

budget:
  gb: null  # The maximum total size of the weight files, in gigabytes (10^9 bytes).
  bits: null  # In place of budget.gb, the maximum bits per weight of the source model. Everything in the weight files counts.
  kl: null  # In place of a size, a bound on the KL divergence of the worst kind of text. The run looks for the smallest checkpoint that scores under this bound.
  context: null  # The context length, in tokens, at which the model will be served. budget.gb must then cover the KV cache too.

stages:
  quantize:
    _target_: stages.Fit
    budget: ${budget}
    format: ${export}
    parallel: ${parallel}
    engine: ${engine}
    evaluate: ${evaluate}
