"""Models that answer in words: a tower, a connector and a language model."""
