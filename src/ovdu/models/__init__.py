"""One interface over transformers and open_clip, for loading, editing and exporting models.

A `Model` is a vision `Tower`, its weights, and a `Readout` that turns the tower's tokens into answers.
"""
