"""The gate: three blocks that are added to a tower, and blank the tokens of one visual domain.

`method` fits a `detector` of tokens, whose votes the `tally` turns into a decision for each token. `circuit`
writes both into weights. A `ledger` keeps a model's gates as data, so that each change writes them anew.
"""
