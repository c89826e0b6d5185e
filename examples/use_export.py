"""Use a run's checkpoint without ovdu: python examples/use_export.py RUN/model PICTURE LABEL..."""

import argparse

from transformers import pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="the model/ folder of a run")
parser.add_argument("picture")
parser.add_argument("labels", nargs="+")
arguments = parser.parse_args()

classify = pipeline("zero-shot-image-classification", model=arguments.checkpoint)
# For SigLIP the pipeline scores each label by itself, so the scores do not add up to one.
answers = classify(
    arguments.picture, candidate_labels=arguments.labels, hypothesis_template="a photo of a {}."
)
for answer in answers:
    print(f"{answer['label']}: {answer['score']:.3g}")
