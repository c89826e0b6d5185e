"""From a model's outputs to what may be done with it. Every method is evaluated by the same path:

1. `embedding` and `predictions` run the models, and `comparison` sets an edit beside its base.
2. `outcomes` says whether each picture is forgotten or kept, and `metrics` counts.
3. A run's test, a check or an audit turns its counts into `evidence`: findings on one set of weights.
4. `verdict` is a pure function of all that evidence.
"""
