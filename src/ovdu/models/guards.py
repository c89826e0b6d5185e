"""Calling into the libraries quietly, and explaining their failures."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from ovdu.errors import OvduError
from ovdu.models.library import unsupported

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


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
def loading(name: str) -> Iterator[None]:
    """Load quietly, without touching the global generator, and explain a failure."""
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            yield
    except OvduError:
        raise
    except GatedRepoError as error:
        raise OvduError(
            f"The model '{name}' needs a login. Accept its terms on its page on the hub, and then {_LOG_IN}."
        ) from error
    except RepositoryNotFoundError as error:
        raise OvduError(
            f"There is no folder '{name}', and the hub shows no such model. Check the name. A private model "
            f"needs a login: {_LOG_IN}."
        ) from error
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
