# The keys of every scheme on whose grid the solver works: all but none, w8a16 and w4a16.
effort: round  # round uses no solver. plain is GPTQ as published. fast adds a search for scales, and solves from the float model's inputs, so that a sweep takes one walk. full also corrects each layer for the errors of earlier layers. best also minimizes the error in the model's predictions.
damping: 0.01  # The share of its mean diagonal that is added to each Hessian.
without: []  # Parts of the method to leave out: search, guard, caution, emphasis, thrift, sequential, drift, residual, openings, rows, tokens, descent, bfloat16.
exclude: []  # Globs of layers to leave float. Routers always are.
