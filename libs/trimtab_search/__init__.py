"""Search spaces, samplers and statistics. This is the only package that imports Optuna.

Start at `search.Search`, which chooses the next configurations of a `problem.Problem`.

- `space`: the parameters and their values.
- `algorithms`: the names of the algorithms. Each has its file in `samplers/`.
- `studies/`: spaces and trials as Optuna sees them.
- `bayes/`: `TransferSampler`, the model behind the default algorithm.
- `statistics`: confidence intervals, and whether two sets of runs differ.

The modules at this level import neither Optuna nor SciPy until they need them.
"""
