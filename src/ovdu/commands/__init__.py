"""The public functions. `arguments` declares what each takes, and `job` and `execution` carry out a run."""
