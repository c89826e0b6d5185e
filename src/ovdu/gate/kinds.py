"""Which kinds of built-in picture belong to the domain to forget, and so are not to be spared.

Likeness cannot tell: beside medical scans, photographs are as like diagrams as other diagrams are. Words can.
"""

from collections import Counter
from collections.abc import Sequence

import torch.nn.functional as F

from ovdu.config import DEFAULT_MODEL
from ovdu.data.catalogue import Sample
from ovdu.data.ordinary import KINDS
from ovdu.models.loading import load_checkpoint
from ovdu.models.model import Model
from ovdu.scoring.embedding import embed
from ovdu.scoring.zero_shot import text_features

_PICTURES = 24
_OTHER_WORDS = ("painting", "cartoon", "sketch", "diagram", "3d render", "medical scan")
_SUBJECTS = ("bird", "boat", "person", "street", "cake", "shoe")
"""A mean over them keeps the style of a prompt and loses its content."""


def kinds_of(model: Model, forget: Sequence[Sample]) -> tuple[str, ...]:
    """Those whose word fits over a third of the pictures. Without a text tower, the default model judges."""
    judge = (
        model if model.readout.has_one_embedding else load_checkpoint(DEFAULT_MODEL, device=str(model.device))
    )
    words = [*dict.fromkeys(kind.word for kind in KINDS.values()), *_OTHER_WORDS]
    styles = text_features(judge, words, [f"a {{}} of a {subject}." for subject in _SUBJECTS])
    # Each against the others, or the vaguest word would win.
    styles = F.normalize(styles - styles.mean(0))
    some = sorted(forget, key=lambda sample: sample.sha256)[:_PICTURES]
    counts = Counter(words[place] for place in (embed(judge, some) @ styles.T).argmax(1).tolist())
    return tuple(name for name, kind in KINDS.items() if 3 * counts[kind.word] > len(some))
