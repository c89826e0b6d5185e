"""`distil`: train the tower to give for a picture what the base gives once the domain is painted grey.

`pairs` makes pictures with their redacted copies, and records the base model's activations for both.
`training` fits a few hidden units of the last MLPs to those pairs, and `method` writes the units into the
weights. The edited model has the base's architecture.
"""
