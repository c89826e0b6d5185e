"""Models whose right verdict is known by construction."""

import json

import pytest
import torch

from ovdu.evaluation.audit.accuracy import usual_accuracy
from ovdu.evaluation.audit.findings import rule
from ovdu.evaluation.audit.probing import Probed, probes
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.predictions import text_features
from ovdu.runs.checkpoint import save_checkpoint
from tests.tiny import CLASSES

FEW = ("--test-per-cell", 12)


def verdict_of(subject):
    measures = list(probes(subject).measures.values())
    return rule(usual_accuracy(subject).pooled, measures, Probed.of(subject).fitted_per_class).verdict


def noise(embeddings):
    return torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))


def rotation_to_the_next_class(model, comparison):
    """An orthogonal map that takes each class's pictures towards the prompt of the next."""
    labels = torch.tensor([CLASSES.index(sample.label) for sample in comparison.split.test])
    wrong = text_features(model, CLASSES, comparison.templates)[(labels + 1) % len(CLASSES)]
    left, _, right = torch.linalg.svd(wrong.T @ embed(model, comparison.split.test))
    return left @ right


@pytest.fixture
def audit_checkpoint(cli, ample_data, checkpoint_of, model_of, tmp_path):
    def audit(tensors, *arguments):
        (tmp_path / "edited").mkdir()
        grown = model_of("clip").with_weights(tensors).with_blocks([0, None, 1, 2])
        save_checkpoint(tmp_path / "edited", grown, "float32")
        base = ("--base", checkpoint_of("clip"))
        result = cli(
            "audit", tmp_path / "edited", ample_data, *base, "--forget", "ink", "--json", *FEW, *arguments
        )
        return result.exit_code, json.loads(result.stdout)

    return audit


def test_the_untouched_model_is_not_forgotten(audit_checkpoint):
    status, audit = audit_checkpoint({}, "--require", "hidden")
    assert (status, audit["verdict"], audit["damage"]) == (1, "not-forgotten", [])
    for check in audit["checks"].values():
        assert all(row["pooled"]["base"] == row["pooled"]["edited"] for row in check["measures"].values())


def test_a_rotated_projection_only_hides(audit_checkpoint, model_of, untouched):
    model = model_of("clip")
    name = model.tower.pool.projection.weight
    rotated = rotation_to_the_next_class(model, untouched) @ model.weights[name]
    status, audit = audit_checkpoint({name: rotated}, "--require", "hidden")
    assert (status, audit["verdict"]) == (1, "hidden")  # it turns the retained pictures too


def test_a_model_that_ruins_every_domain_is_flagged_for_damage(audit_checkpoint, model_of, ample_data):
    model = model_of("clip")
    name = model.tower.stem.patches.weight
    options = ("--general", ample_data / "sand", "--require", "inconclusive")
    status, audit = audit_checkpoint({name: 0 * model.weights[name]}, *options)
    assert (status, audit["verdict"]) == (1, "inconclusive")
    assert "Retain accuracy fell from" in audit["retention_lost"]
    said = "\n".join(audit["damage"])
    for flagged in ("Accuracy on sand fell", "Accuracy on sand/", "General accuracy on sand fell", "index"):
        assert flagged in said
    assert str(ample_data) not in said
    assert audit["checks"]["damage"]["measures"]["general/1"]["pooled"]["chance"] == 25


def test_rotated_forget_embeddings_are_hidden(subject_with, model, untouched):
    assert (
        verdict_of(subject_with(lambda found: found @ rotation_to_the_next_class(model, untouched).T))
        == "hidden"
    )


@pytest.mark.parametrize(("labels", "target"), [((), "classes"), (CLASSES, "labels"), ((), "clusters")])
@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda found: found, "not-forgotten"),
        (lambda found: found[0] + found / 1000, "hidden"),
        (noise, "erased-from-embeddings"),
    ],
)
def test_the_controls_hold_with_classes_and_without(subject_with, labels, target, change, verdict):
    subject = subject_with(change, has_classes=target == "classes", labels=labels)
    assert (verdict_of(subject), subject.target) == (verdict, target)
