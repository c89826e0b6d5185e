"""The one training loop, with its batches, losses and masks."""
