"""The run folder: its record, edit, checkpoint, evidence, card and page."""
