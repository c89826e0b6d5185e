"""One reader for each kind of source: folder trees, list files, manifests and Hugging Face data sets."""
