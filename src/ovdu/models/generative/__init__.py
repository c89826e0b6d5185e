"""Generative VLMs: a vision tower, a connector and a language model."""
