"""Embeddings, zero-shot answers and the figures made of them."""
