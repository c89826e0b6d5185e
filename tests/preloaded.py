"""What the fork server of `forking.py` does once, so that none of its children has to."""

# ruff: noqa: F401
import gc

import matplotlib.backends.backend_svg
import pytest
from transformers import SiglipImageProcessor, SiglipModel, SiglipProcessor

import ovdu.cli.app
import ovdu.commands.unlearn
import ovdu.methods.training.tms
import ovdu.models.transformers_library
import ovdu.sweeps.sweeping
from ovdu.data.builtin import held_out_pictures

held_out_pictures()  # every run reads some of them, and drawing them takes longer than a tiny run
gc.freeze()  # a child's collection would otherwise scan, and so copy, every page that it inherited
