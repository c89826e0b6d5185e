"""The paper's method (TMS), its baselines, and the training code that they share."""
