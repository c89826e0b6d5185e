"""Calling into the libraries quietly, running no code from a model, and explaining their failures."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from ovdu.errors import OvduError
from ovdu.models.library import unsupported


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' own notes and progress bars."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _unprompted() -> Iterator[None]:
    """transformers would offer to run a tokenizer's code for open_clip, and ask the hub to convert `.bin`."""
    with (
        patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0),
        patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"),
    ):
        yield


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Load quietly, without touching the global generator, and explain a failure."""
    try:
        with quietly(), _unprompted(), torch.random.fork_rng(devices=[]):
            yield
    except OvduError:
        raise
    except pickle.UnpicklingError as error:
        raise OvduError(
            f"The weights file of '{name}' is damaged or holds more than tensors, and ovdu runs no code from "
            "a model. Use the same weights as a .safetensors file."
        ) from error
    except Exception as error:  # the hub, safetensors and both libraries each raise their own types
        if "trust_remote_code" in str(error):
            raise unsupported(name, "it needs code of its own, which ovdu never runs") from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OvduError(
            f"Cannot load the model '{name}': {cause}\nCheck the name or the folder. A hub model needs the "
            "network once: after a broken download, run the command again."
        ) from error
