"""The gate: a detector of the forget domains, written into the weights with what it triggers."""
