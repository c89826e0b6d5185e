"""The paper: its method and baselines, and the one training loop that they share."""
