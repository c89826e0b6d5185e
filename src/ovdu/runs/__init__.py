"""One run from start to finish, its folder, and sweeps of many."""
