"""How deep the forgetting goes. `checks` runs each check on a `subject`, which gives tables of `results`.
`findings` draws the conclusions from those tables alone.
"""
