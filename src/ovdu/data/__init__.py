"""Turn any source into one catalogue, decode its pictures and draw the split."""
