# The keys of every scheme on whose grid the solver works: all but none, w8a16 and w4a16.
effort: round  # round uses no solver. plain is GPTQ as published. fast adds a search for scales. fast solves from the float model's inputs, so the jobs of a sweep share one walk. full also corrects each layer for the errors of earlier layers. best also minimizes the error in the model's predictions.
damping: 0.01  # The fraction of each Hessian's mean diagonal that is added to its diagonal.
without: []  # Parts of the solver to turn off: search, guard, caution, emphasis, thrift, sequential, drift, residual, openings, rows, tokens, descent, bfloat16. docs/solver.md explains each part.
exclude: []  # Globs of layers to leave float. Routers always stay float.
