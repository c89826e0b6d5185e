"""How deep the forgetting goes: the checks, the verdict and entanglement."""
