"""What became of each picture, the evidence on one set of weights, and the verdict that follows from it."""
