"""The run folder: its record, edit, checkpoint, audit and page."""
