import pytest
import torch

from ovdu.commands.job import prepare_job
from ovdu.errors import OvduError
from ovdu.methods.training.fisher import (
    MaskSettings,
    diagonal_fisher,
    rank_matched_mask,
    sensitivity_ratio,
    share_mask,
    threshold_mask,
)
from ovdu.methods.training.tms import TmsSettings, tms
from ovdu.methods.training.trainer import Trainer
from tests.tiny import RECIPE


def test_the_ratio_and_mask_are_equations_3_and_4():
    forget, retain = {"w": torch.tensor([3.0, 1, 0, 0, 1e-12])}, {"w": torch.tensor([1.0, 3, 2, 0, 0])}
    ratio = sensitivity_ratio(forget, retain)
    assert ratio["w"].tolist() == pytest.approx([0.5, -0.5, -1, 0, 1])
    assert threshold_mask(ratio, 0.3)["w"].tolist() == [True, False, False, False, True]
    assert threshold_mask(ratio, 0.5)["w"].tolist() == [False, False, False, False, True]


@pytest.mark.parametrize("seed", range(5))
def test_the_rank_matched_mask_takes_the_mean_size_from_the_top_of_the_mixed_ratio(seed):
    generator = torch.Generator().manual_seed(seed)
    first, second, mixed, retain = (
        {"a": torch.rand(7, 3, generator=generator), "b": torch.rand(19, generator=generator)}
        for _ in range(4)
    )

    def flat(tensors):
        return [value for tensor in tensors.values() for value in tensor.flatten().tolist()]

    def ratios(fisher):
        return [(f - r) / (f + r) for f, r in zip(flat(fisher), flat(retain), strict=True)]

    count = round((sum(r > 0.1 for r in ratios(first)) + sum(r > 0.4 for r in ratios(second))) / 2)
    top = sorted(ratios(mixed), reverse=True)[:count]
    mask = rank_matched_mask({"x": first, "y": second}, mixed, retain, {"x": 0.1, "y": 0.4})
    assert flat(mask) == [ratio in top for ratio in ratios(mixed)]


def test_a_density_takes_that_share_of_the_highest_ratios_over_all_tensors():
    ratio = {"a": torch.tensor([[-0.9, -0.2], [-0.5, -0.95]]), "b": torch.linspace(-1, -0.3, 6)}
    mask = share_mask(ratio, 0.3)
    assert mask["a"].tolist() == [[False, True], [False, False]]
    assert mask["b"].tolist() == [False] * 4 + [True] * 2


def test_each_forget_domain_may_have_its_own_threshold():
    thresholds = MaskSettings(tau={"Line Art": 0.6}).thresholds(["line_art", "ink"])
    assert thresholds == {"line_art": 0.6, "ink": MaskSettings().tau}
    with pytest.raises(OvduError, match="Did you mean 'ink'"):
        MaskSettings(tau={"inc": 0.6}).thresholds(["ink"])


@pytest.mark.parametrize("forget", [("ink",), ("ink", "neon")])
def test_weights_outside_the_mask_keep_their_bits(forget, model, data):
    job = prepare_job({"data": data, "forget": forget, "shots": 3, "test_per_cell": 1})
    train = job.train
    settings = TmsSettings(**RECIPE | {"layers": 2, "steps": 3}, weight_decay=1, tau=0.3)

    def fisher(domains):
        chosen = [index for index, sample in enumerate(train.samples) if sample.domain in domains]
        return diagonal_fisher(
            Trainer(model, train, settings), chosen, 1, unit_norm=settings.fisher_unit_norm
        )

    by_domain, retain = {domain: fisher([domain]) for domain in forget}, fisher({"neon", "sand"} - {*forget})
    mask = rank_matched_mask(by_domain, fisher(forget), retain, dict.fromkeys(forget, 0.3))
    edit = tms(model, train, job.validation, settings)
    assert edit.tensors.keys() == mask.keys()
    allowed = torch.cat([mask[name].flatten() for name in mask])
    changed = torch.cat([(edit.tensors[name] != model.weights[name]).flatten() for name in mask])
    # The mixed Fisher is summed here in another order, which may swap neighbours at the cut.
    assert (changed & ~allowed).sum() <= (8 if len(forget) > 1 else 0)
    assert changed.sum() > 0.99 * allowed.sum()
    assert edit.diagnostics["mask_density"] == pytest.approx(100 * float(allowed.float().mean()), abs=0.01)
