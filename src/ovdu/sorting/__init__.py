"""From a heap of pictures and a few words to three piles: forget, retain and unsure."""
