"""One interface over transformers and open_clip: loading, editing and export."""
