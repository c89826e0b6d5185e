"""Parse, call, print. Heavy libraries are imported inside commands, so `--help` answers at once."""
