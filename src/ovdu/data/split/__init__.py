"""From a catalogue to the pictures that a run trains, validates and tests on."""
