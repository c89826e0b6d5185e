"""From words and embeddings to a score for each picture, cut at zero, without true labels.

Words judge a group of alike pictures far better than one picture. So groups get the first labels, and a
ridge fitted on those sharpens each picture's score. It is fitted once, and never on its own answers, so a
domain cannot creep into its neighbour.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.model import Model
from ovdu.scoring.k_means import k_means
from ovdu.sorting.words import Words, styles

_KINDS = (
    *(("painting", "oil painting"), ("cartoon", "clip art"), ("sketch", "line drawing")),
    *(("diagram",), ("3d render",), ("screenshot",)),
)
"""Beside a photo, a sketch is as much "a cartoon" as a cartoon is. Kinds that the words do not mean stay."""
_MEANT_WITHIN = 0.15
"""Of the cosine of the kind that is nearest to a phrase. "Artwork" means three kinds, and "cartoon" one."""
_LOGIT_SCALE = 100
_GROUPS, _FEWEST = 12, 3
_CLEAR_LEAD = 1
_PLAIN_MARGIN = 2
"""Logits by which a picture is to forget whatever its group is, so that a rare domain is found."""
_RIDGE, _RIDGE_SHARE = 1.0, 0.6
_NEAREST_CUT, _FURTHEST_CUT = 2.8, 4
"""In standard deviations from the retained pictures. Theirs is a longer tail than a normal one."""
_CAUTION = 1.1
"""A false alarm loses a picture whole, so the cut lies a little towards the side to forget."""
_SMALLEST_DISTANCE = 0.5
"""Where the sides lie 2 apart."""
_COST_OF_EXCUSE = 0.15
"""With fewer rivals to beat, more retained pictures slip through."""
_HIGHEST = 3
"""For a picture that is excused from all the rivals in the heap."""
_MAD_TO_DEVIATION = 1.4826


def score_heap(model: Model, embeddings: Tensor, words: Words, labels: Tensor) -> Tensor:
    """Over 0 to forget, and typically 1 or −1. `labels` are 1, −1, or 0 for none.

    A picture must beat every rival by one of the phrases. Each phrase is scored as if it stood alone, and is
    then excused from the kinds that the other phrases mean, so that a picture between a painting and a
    cartoon need beat neither. A further phrase only adds to a maximum and takes from a minimum, so it
    lowers no score.
    """

    def logits(prompts: Tensor) -> Tensor:
        return _LOGIT_SCALE * (embeddings @ prompts.T).double()

    phrases, photo = [styles(model, [phrase]) for phrase in words.describe], styles(model, ["photo"])
    kinds = torch.stack([styles(model, kind).mean(0) for kind in _KINDS])
    likenesses = (F.cosine_similarity(phrase - photo, kinds - photo) for phrase in phrases)
    meant = torch.stack([each >= each.max() - _MEANT_WITHIN for each in likenesses])
    by_kind, unlike, scores = logits(kinds), logits(styles(model, words.unlike)), []
    for phrase, is_meant in zip(phrases, meant, strict=True):
        against = cut(
            embeddings.double(), logits(phrase), by_kind[:, is_meant], unlike, by_kind[:, ~is_meant], labels
        )
        is_rival = F.pad(~meant.any(0)[~is_meant], (len(words.unlike), 0), value=True)
        scores += [against.amin(1), against[:, is_rival].amin(1) - _COST_OF_EXCUSE]
    return torch.stack(scores).amax(0).clamp(max=_HIGHEST)


def cut(
    embeddings: Tensor, phrase: Tensor, meant: Tensor, unlike: Tensor, others: Tensor, labels: Tensor
) -> Tensor:
    """From logits to a score against each rival, which is infinite if the heap lacks that rival."""
    rivals = torch.cat([unlike, others], 1)
    piles = _first_piles(phrase, meant, rivals, unlike.shape[1], labels)
    is_forget, margins = piles < 0, phrase - rivals
    present = [rival for rival in range(rivals.shape[1]) if (piles == rival).sum() >= _FEWEST]
    if not present:
        return F.pad((phrase - unlike) / _PLAIN_MARGIN, (0, others.shape[1]), value=torch.inf)
    if is_forget.sum() < _FEWEST:  # one side alone: only plain cases go to the other
        return margins / _PLAIN_MARGIN - 1
    centred, scores = embeddings - embeddings.mean(0), torch.full_like(margins, torch.inf)
    for rival in present:
        scores[:, rival] = _against(centred, margins[:, rival], is_forget, piles == rival, labels)
    least = scores.amin(1)
    typical = [least[side].abs().median().nan_to_num(1).clamp(min=1e-6) for side in (least >= 0, least < 0)]
    return scores / torch.where(scores >= 0, typical[0], typical[1])


def _first_piles(phrase: Tensor, meant: Tensor, rivals: Tensor, named: int, labels: Tensor) -> Tensor:
    """For each picture, the rival that suits its group best, or −1 where that is to be forgotten.

    The first `named` rivals are the user's.
    """
    logits = torch.cat([phrase, meant, rivals], 1)
    logits -= logits.mean(1, keepdim=True)
    groups, centres, _ = k_means(logits, min(_GROUPS, len(logits)), tries=3)
    best = centres[:, -rivals.shape[1] :].max(1)
    leads = centres[:, : -rivals.shape[1]].amax(1) - best.values
    if not ((leads < 0) & (best.indices < named)).any():
        leads += _CLEAR_LEAD  # with nothing that the user named to retain, other kinds must be plain
    nearest = torch.cdist(centres, centres).fill_diagonal_(torch.inf).argmin(1)
    # A group that leads only narrowly may be the fringe of a retained domain, as toys are of photos.
    is_forget = ((leads > _CLEAR_LEAD) | ((leads > 0) & (leads[nearest] > 0)))[groups]
    is_forget |= (phrase - rivals).amin(1) > _PLAIN_MARGIN
    return best.indices[groups].masked_fill(torch.where(labels == 0, is_forget, labels > 0), -1)


def _against(centred: Tensor, margins: Tensor, is_forget: Tensor, is_rival: Tensor, labels: Tensor) -> Tensor:
    def scaled(values: Tensor) -> Tensor:
        low, high = values[is_rival].median(), values[is_forget].median()
        return (2 * values - low - high) / (high - low).clamp(min=0.5)

    by_words, sides = scaled(margins), is_forget * 2.0 - 1
    targets = torch.where(labels == 0, (sides + by_words.clamp(-1, 1)) / 2, sides)
    fitted = scaled(_held_out_ridge(centred, targets, is_forget | is_rival))
    scores = scaled(torch.lerp(by_words, fitted, _RIDGE_SHARE))
    low, high = (
        _MAD_TO_DEVIATION * (scores[side] - scores[side].median()).abs().median() + 1e-6
        for side in (is_rival, is_forget)
    )
    # About as many of its own deviations from either side, within bounds.
    distance = low * (2 * _CAUTION / (low + high)).clamp(_NEAREST_CUT, _FURTHEST_CUT)
    return scores + 1 - distance.clamp(min=_SMALLEST_DISTANCE, max=2)


def _held_out_ridge(features: Tensor, targets: Tensor, is_fitted: Tensor) -> Tensor:
    """Each picture's value from a fit without it, or it would only repeat its own first label."""
    design = F.pad(features, (0, 1), value=1)
    rows = design[is_fitted]
    inverse = torch.linalg.inv(rows.T @ rows + _RIDGE * torch.eye(design.shape[1]))
    values: Tensor = design @ (inverse @ (rows.T @ targets[is_fitted]))
    leverage = (rows @ inverse * rows).sum(1)
    values[is_fitted] = (values[is_fitted] - leverage * targets[is_fitted]) / (1 - leverage)
    return values
