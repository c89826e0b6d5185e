"""The gate: three blocks that are added to a tower, and blank the tokens of one visual domain.

`method` fits a `pooled` classifier of whole pictures or, for regions, a `detector` that classifies tokens.
The `tally` turns their votes into a decision for each token, and `circuit` writes all that into weights.
A `ledger` keeps a model's gates as data, so that each change writes them anew.
"""
