"""A reader for each kind of source. All of them give a catalogue."""
