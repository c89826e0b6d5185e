"""Open-vocabulary domain unlearning for CLIP and SigLIP."""
