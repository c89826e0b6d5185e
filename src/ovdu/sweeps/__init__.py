"""Many runs from one plan: checking it, running its jobs here or on a cluster, and reporting them."""
