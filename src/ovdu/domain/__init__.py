"""Defining the domain to forget, from pictures, words or both.

The `vocabulary` names the style of a picture or a word. The `classifier` separates the domain from the styles
that it does not include. `sorting` uses both to pseudo-label an unsorted folder, and `manifest` stores that.
"""
