"""Unlearning methods. One is a function `(model, train, validation, settings) -> Edit`.

The names exported here are what a method in a user's own file builds on.
"""

from ovdu.config import Cost, MethodSettings
from ovdu.examples import Examples
from ovdu.methods.training.settings import TrainSettings
from ovdu.methods.training.trainer import Outputs, fine_tune
from ovdu.models.edit import Edit
from ovdu.models.model import Model

__all__ = ["Cost", "Edit", "Examples", "MethodSettings", "Model", "Outputs", "TrainSettings", "fine_tune"]
