"""Calling into the libraries quietly, and explaining their failures."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from ovdu.errors import OvduError, causes, detail, refused_path
from ovdu.models.devices import SMALLER_MODEL, explaining_memory
from ovdu.models.library import unsupported

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_OF_THE_NETWORK = ConnectionError, TimeoutError, LocalEntryNotFoundError, HfHubHTTPError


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
        with quietly(), torch.random.fork_rng(devices=[]), explaining_memory(SMALLER_MODEL):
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
    except Exception as error:  # the hub, safetensors and both libraries each raise their own types
        if "trust_remote_code" in str(error):
            raise unsupported(name, "it needs code of its own, which ovdu never runs") from error
        raise OvduError(f"Cannot load the model '{name}': {_explanation(error)}") from error


def _explanation(error: Exception) -> str:
    if refusal := refused_path(error):
        return (
            f"the system refuses {refusal}. Check its permissions. Downloads go to a cache in the home "
            "folder, and HF_HOME moves that."
        )
    if any(isinstance(each, pickle.UnpicklingError) for each in causes(error)):
        found = re.search(r"GLOBAL (\S+)", str(error))
        return (
            f"its weights file is damaged or holds more than tensors{f' ({found[1]})' if found else ''}, and "
            "ovdu runs no code from a model. Use the same weights as a .safetensors file."
        )
    if any(map(_is_of_the_network, causes(error))):
        return (
            f"{detail(error)}\nCheck the name. A hub model needs the network once: after a broken download, "
            "run the command again."
        )
    return detail(error)


def _is_of_the_network(error: BaseException) -> bool:
    from_a_client = type(error).__module__.startswith(("http", "urllib", "requests", "ssl"))
    return from_a_client or isinstance(error, _OF_THE_NETWORK)
