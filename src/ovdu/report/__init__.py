"""Tables, plots and HTML pages. Everything here takes results as values, and reads no run folder."""
