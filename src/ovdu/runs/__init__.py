"""One command from start to finish, and the run folder."""
