"""Unlearn from Python: python examples/unlearn.py DATA DOMAIN RUN [--model MODEL]"""

import argparse

import ovdu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="pictures, as <domain>/<class>/ folders")
parser.add_argument("domain", help="the domain to forget")
parser.add_argument("run", help="a new folder")
parser.add_argument("--model", default="google/siglip-base-patch16-224")
arguments = parser.parse_args()

# Any setting of `ovdu unlearn` is a keyword, and `model` may also be a model in memory.
run = ovdu.unlearn(
    arguments.data, forget=arguments.domain, out=arguments.run, model=arguments.model, method="tms", shots=4
)

print(f"Forget accuracy: {run.before.forget_accuracy:.1f} -> {run.after.forget_accuracy:.1f}")
print(f"Retain accuracy: {run.before.retain_accuracy:.1f} -> {run.after.retain_accuracy:.1f}")
for warning in run.warnings:
    print(f"Warning: {warning}")
print(f"Checkpoint: {run.folder / 'model'}")
