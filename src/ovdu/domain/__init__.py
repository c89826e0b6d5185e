"""What belongs to the domain to forget, from pictures, words or both.

A `vocabulary` of styles says what a picture or a word is. The `classifier` learns the domain against the
styles that it does not include, and the `sorter` uses both to put an unsorted folder on three piles.
"""
