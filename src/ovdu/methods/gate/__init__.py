"""The gate: three blocks that are added to a vision tower, and blank the tokens of one visual domain.

1. `method` fits a classifier on `token_data`: a `pooled_classifier` of whole pictures or, to find regions, a
   `token_classifier`. `pins` override it for single pictures.
2. `blank_token` tunes the constant that replaces a forgotten token, with `abstention` for generative models.
3. `circuit` writes both into weights, in the room that `residual_stream` finds.

The `ledger` keeps a model's gates as data, so that `amending` can change them and write the blocks anew.
"""
