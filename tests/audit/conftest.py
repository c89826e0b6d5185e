import shutil
from dataclasses import replace

import pytest
import torch.nn.functional as F

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.evaluation.audit.subject import Subject
from ovdu.evaluation.comparison import Comparison, Reading
from tests.tiny import write_data


@pytest.fixture(scope="session")
def ample_data(tmp_path_factory):
    """Two domains, with enough pictures for any verdict."""
    return write_data(tmp_path_factory.mktemp("ample") / "data", per_cell=36, domains=("ink", "sand"))


@pytest.fixture(scope="session")
def untouched(ample_data, model):
    """The tiny model beside itself, on 128 forget pictures."""
    job = prepare_job({"data": ample_data, "forget": "ink", "shots": 4, "test_per_cell": 32})
    return Comparison.of(model, model, job.split, job.settings.templates)


@pytest.fixture(scope="session")
def subject_with(untouched):
    """A subject whose edit is a function of the forget embeddings, as no small change of weights is."""

    def build(change, *, has_classes=True, labels=()):
        split, before = untouched.split, untouched.before
        if not has_classes:
            split = replace(split, classes=(), class_names={}, seen=())
            before = Reading.of(before.model, before.embeddings, split, untouched.templates)
        embeddings = before.embeddings.clone()
        embeddings[untouched.is_forget] = F.normalize(change(embeddings[untouched.is_forget]), dim=-1)
        after = Reading.of(before.model, embeddings, split, untouched.templates)
        return Subject.of(replace(untouched, split=split, before=before, after=after), labels)

    return build


@pytest.fixture
def own_run(run, tmp_path):
    """A copy of a finished run with 32 forget pictures to test on."""
    return ovdu.open_run(shutil.copytree(run.folder, tmp_path / "run"))
