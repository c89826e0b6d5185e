"""Loading a `Model` from a hub id, a folder, an open_clip name or a module in memory, and testing it."""

import copy
import math
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from PIL import Image
from torch import Tensor, nn
from transformers.utils import logging

from ovdu.errors import OvduError, a_few, causes, detail, import_extra, refused_path
from ovdu.files import read_json, refuse_placeholders
from ovdu.models.devices import SMALLER_MODEL, choose_device, explaining_memory
from ovdu.models.hub import (
    OPEN_CLIP_WEIGHTS,
    SMALL_FILES,
    file_and_tag,
    folder_of,
    folder_with_weights,
    load_processor,
    refuse_other_formats,
    require_tensor_files,
)
from ovdu.models.library import Library, unmerged_adapter, unsupported
from ovdu.models.model import Model
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import recorded_warnings, silenced, warn, working

IN_MEMORY = "(in memory)"
_OPEN_CLIP = "open_clip:"
_TEST_SIZES = (61, 43), (43, 97)
"""A wide and a tall size that no tower takes, so that the processor must resize or crop both."""
_TEST_PROMPTS = "a dog", "a photo of the horse."
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_NETWORK_ERRORS = ConnectionError, TimeoutError, LocalEntryNotFoundError, HfHubHTTPError


def locate(name: str | Path) -> str:
    """The name as a run records it, with local paths made absolute. Refuses what cannot be a model."""
    name = str(name)
    if name.startswith(_OPEN_CLIP):
        architecture, _, weights = name.partition("/")
        file, tag = file_and_tag(weights)
        return f"{architecture}/{file}{f'+{tag}' if tag else ''}" if file else name
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.absolute())
    _refuse_broken_links([path])
    if path.is_file():
        require_tensor_files([path])
        refuse_other_formats(str(path))
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise OvduError(
            f"There is no model folder at {name}. Give a hub id, a checkpoint folder, a run folder, "
            "or open_clip:ARCHITECTURE/TAG, where a weights file may stand for the tag."
        )
    return name


def load_checkpoint(name: str | Path, *, device: str | None = None, revision: str | None = None) -> Model:
    with recorded_warnings() as warnings:
        model = open_checkpoint(name, device=device, revision=revision)
    return _tested(replace(model, warnings=tuple(warnings)))


def open_checkpoint(name: str | Path, *, device: str | None = None, revision: str | None = None) -> Model:
    """Load without hashing or testing the weights, which would page in those that are never used."""
    choose_device(device)
    name = locate(name)
    with working("Loading the model"), loading(name):
        if name.startswith(_OPEN_CLIP):
            if revision:
                warn(f"open_clip cannot load a given revision of {name}, so its latest is used.")
            return _wrap(_open_clip_library().load(name.removeprefix(_OPEN_CLIP)), name, None, device)
        folder = folder_of(name, revision)
        commit = None if Path(name).is_dir() else folder.name
        try:
            library = _library_of(name, commit, folder)
        except Exception:  # a placeholder that no library reads does no harm, so look for one only now
            refuse_placeholders(path for pattern in SMALL_FILES for path in folder.glob(pattern))
            raise
        return _wrap(library, name, commit, device)


def _library_of(name: str, commit: str | None, folder: Path) -> Library:
    """`folder` may hold only the small files so far, so that an unsupported model costs no large download."""
    _refuse_broken_links(path for pattern in ("*.json", *OPEN_CLIP_WEIGHTS) for path in folder.glob(pattern))
    file = folder / "config.json"
    config = read_json(file) if file.is_file() else {}
    if any(folder.glob("adapter_config.json")) or any(folder.glob("adapter_model.*")):
        raise unmerged_adapter(name)
    # Some models come in both formats. Others have a config.json for timm, or for a wrapper.
    if (folder / "open_clip_config.json").is_file() and config.get("model_type") not in ("clip", "siglip"):
        adapter = _open_clip_library()
        library: Library = adapter.load(f"local-dir:{folder_with_weights(name, commit, OPEN_CLIP_WEIGHTS)}")
        return library
    if not file.is_file():
        refuse_other_formats(name, commit)
        raise OvduError(
            f"{name} holds no model: it has neither config.json nor open_clip_config.json. "
            "Give a checkpoint folder, a run folder or a hub id."
        )
    from ovdu.models import transformers_library

    return transformers_library.load(name, commit, folder, config)


def _refuse_broken_links(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise OvduError(
                f"{path} is a link to {path.readlink()}, which is not there. Mount or restore that, or copy "
                "the model again with the files that its links lead to, as `cp -rL` does."
            )


def adopt(
    module: nn.Module, processor: Any = None, *, architecture: str | None = None, device: str | None = None
) -> Model:
    """Wrap a copy of `module`, so that the caller's module stays as it is."""
    native: Any = _uncompiled(copy.deepcopy(module))
    if hasattr(native, "merge_and_unload"):  # PEFT's wrapper, which would export its adapter alone
        native = native.merge_and_unload()
    origin = getattr(native, "name_or_path", None)
    if any(hasattr(each, "base_layer") for each in native.modules()):
        raise unmerged_adapter(origin or IN_MEMORY)
    library: Library
    with loading(origin or IN_MEMORY):
        if hasattr(native, "visual"):
            if architecture is None:
                raise OvduError(
                    "An open_clip model does not know its own architecture. "
                    "Pass ovdu.load_model(model, architecture='ViT-B-16') in its place."
                )
            library = _open_clip_library().OpenClipLibrary(native.float(), architecture, processor)
        elif not hasattr(native, "config"):
            raise unsupported(type(module).__name__, "it is neither from transformers nor from open_clip")
        else:
            from ovdu.models.transformers_library import model_class, wrap

            model_class(origin or IN_MEMORY, native.config.to_dict())
            if processor is None and not origin:
                raise OvduError(
                    "This model has no saved processor. Pass ovdu.load_model(model, processor) in its place."
                )
            library = wrap(native, processor or load_processor(str(folder_of(str(origin)))))
        return _tested(_wrap(library, origin or IN_MEMORY, None, device))


def _uncompiled(module: nn.Module) -> nn.Module:
    """Remove the wrappers that `torch.compile` puts around a module or any of its parts."""
    module = getattr(module, "_orig_mod", module)
    for name, child in list(module.named_children()):
        setattr(module, name, _uncompiled(child))
    return module


def _open_clip_library() -> Any:
    import_extra("open_clip", extra="open-clip", purpose="An open_clip model")
    from ovdu.models import open_clip_library

    return open_clip_library


def _wrap(library: Library, name: str, revision: str | None, device: str | None) -> Model:
    native, known = library.native, library.tower.names()
    vision = {id(tensor) for tensor in library.vision.parameters()}
    for key, tensor in native.named_parameters():
        if id(tensor) in vision and key not in known:
            raise unsupported(name, f"its vision tower has a tensor that CLIP and SigLIP lack ({key})")
    with explaining_memory(SMALLER_MODEL):
        native.eval().requires_grad_(False).to(choose_device(device))
    weights = {key: native.get_parameter(key).detach() for key in known}
    return Model(name, revision, library, library.tower, library.readout, weights)


def _tested(model: Model) -> Model:
    with working("Trying the model"), loading(model.name):
        _self_test(model)
    return replace(model, known_digests=model.digests)


def quietly() -> AbstractContextManager[None]:
    """Turn off transformers' own messages and progress bars."""
    return silenced(logging)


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
    if any(map(_is_network_error, causes(error))):
        return (
            f"{detail(error)}\nCheck the name. A hub model needs the network once: after a broken download, "
            "run the command again."
        )
    return detail(error)


def _is_network_error(error: BaseException) -> bool:
    from_a_client = type(error).__module__.startswith(("http", "urllib", "requests", "ssl"))
    return from_a_client or isinstance(error, _NETWORK_ERRORS)


class _OnePicture(NamedTuple):
    """The `Pictures` protocol for a single picture, without the cache."""

    name: str
    output: dict[str, Tensor]

    @property
    def embeddings(self) -> Tensor:
        return self.output["embedding"][None].cpu()

    def text(self, tower: TextReadout, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        features = tower.encode(tower.tokenize(names, templates)[:, 0]).cpu()
        if torch.allclose(features[0], features[1], atol=1e-6):
            raise OvduError(
                f"The text tower of '{self.name}' makes the same of every prompt, so its tokenizer or its "
                "eos_token_id does not fit it. Copy those from the model that it was made from."
            )
        return features

    def each(self, asked: object, ask: Callable[[Tensor, tuple[int, int] | None], Tensor]) -> Tensor:
        return ask(self.output["features"], None)[None].cpu()


@torch.no_grad()
@explaining_memory(SMALLER_MODEL)
def _self_test(model: Model) -> None:
    """Require finite weights, and finite scores for one picture."""
    # One picture and prompt reach few rows of an embedding table, so every tensor is looked at too.
    tensors = model.library.native.named_parameters()
    if faulty := [name for name, each in tensors if not torch.stack(each.aminmax()).isfinite().all()]:
        raise _not_finite(model, f"has NaN or infinite weights in {a_few(faulty)}")
    tokens = model.advance(_fitting_pixels(model), PIXELS, model.readout.depth(model.tower))
    (output,) = model.readout.read(model.tower, model.weights, tokens)
    if not output["embedding"].isfinite().all():
        raise _not_finite(model, "gives non-finite embeddings of a picture")
    if (
        not model.readout.probabilities(_OnePicture(model.name, output), _TEST_PROMPTS, ["{}"])
        .isfinite()
        .all()
    ):
        raise _not_finite(model, f"gives non-finite scores, from its {model.readout.reader} or their scale")


def _not_finite(model: Model, fault: str) -> OvduError:
    return OvduError(
        f"The model '{model.name}' {fault}. Use a checkpoint from before its training or conversion went "
        "wrong."
    )


def _fitting_pixels(model: Model) -> Tokens:
    """Check that the processor makes pictures of the size that the tower takes, and return one tile."""
    stem, grey = model.tower.stem, Image.linear_gradient("L").convert("RGB")
    patch = model.weights[stem.patches.weight].shape[-1]
    patches = model.tower.tokens_per_tile(model.weights) - bool(stem.class_token)
    made = [model.library.preprocess(grey.resize(size)).values[-1:] for size in _TEST_SIZES]
    for size, pixels in zip(_TEST_SIZES, made, strict=True):
        height, width = pixels.shape[-2:]
        if (height // patch) * (width // patch) != patches or pixels.shape != made[0].shape:
            side = math.isqrt(patches) * patch
            raise OvduError(
                f"The processor of '{model.name}' turns a picture of {size[0]}×{size[1]} pixels into "
                f"{width}×{height}, and its tower reads {patches} patches, as in {side}×{side}. Mend the "
                "processor's size and crop, or copy its files from the model that it was made from."
            )
        if not pixels.isfinite().all():
            raise OvduError(
                f"The processor of '{model.name}' makes non-finite pixels. Mend its mean and std."
            )
    return Tokens.of(made[0]).to(model.device)
