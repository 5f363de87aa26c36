# The keys of every scheme on whose grid the solver works: all but none, w8a16 and w4a16.
effort: round  # round: no solver. plain: GPTQ as published. fast: with a search for scales, from the float model's inputs, so that a sweep takes one walk. full: each layer also makes up for those before it. best: also aimed at its predictions.
damping: 0.01  # The share of its mean diagonal that is added to each Hessian.
without: []  # Parts of the method to leave out: search, guard, caution, emphasis, thrift, sequential, drift, residual, openings, rows, tokens, descent, bfloat16.
exclude: []  # Globs of layers to leave float. Routers always are.
