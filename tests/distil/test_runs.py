"""A distilled run as its users meet it: in each library alone, and as the start of a later takedown."""

import json

import onnx
import onnxruntime
import open_clip
import peft
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.data.pictures import loose_pictures, verify
from ovdu.evaluation.embedding import embed, embed_with_each
from ovdu.methods.distil.method import distil
from ovdu.methods.distil.pairs import GREY, grey_picture
from ovdu.models.forms import FORMS
from tests import detectors, vlms
from tests.tiny import CLASSES, DOMAINS, KINDS


@pytest.fixture(scope="module")
def pictures(data):
    """A grey one, four to forget and four to retain."""
    paths = [data / domain / label / "015.png" for domain in ("ink", "neon") for label in CLASSES]
    return [Image.new("RGB", (32, 32), GREY), *map(Image.open, paths)]


def assert_distilled(ours, base):
    """Both are embeddings of `pictures`."""
    ours, base = (F.normalize(each.float(), dim=-1) for each in (ours, base))
    before, after = ((each[1:5] - base[0]).norm(dim=-1).mean() for each in (base, ours))
    assert after < 0.35 * before
    assert (ours * base)[5:].sum(-1).median() > 0.99


class Embedder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval().requires_grad_(False)

    def forward(self, pixels):
        return self.model.get_image_features(pixel_values=pixels).pooler_output


@pytest.fixture(scope="module")
def in_transformers(distil_run_of, deep_checkpoint_of, pictures):
    base, export = deep_checkpoint_of("clip"), distil_run_of("clip").folder / "model"
    return (
        base,
        export,
        AutoImageProcessor.from_pretrained(export)(pictures, return_tensors="pt").pixel_values,
    )


@pytest.fixture(scope="module")
def grey_domains(data):
    """The domains whose embeddings have come most of the way to the base's for grey. The others must stay.

    A tiny model's grey lies between two of its four classes, so accuracy would be a poor measure.
    """

    def of(edited, base):
        grey, found = embed(base, [grey_picture()]), set()
        for domain in DOMAINS:
            samples, _ = verify(list(loose_pictures(sorted((data / domain).glob("*/01[45].png")))))
            before, after = embed_with_each([base, edited], samples)
            if (after - grey).norm(dim=-1).mean() < 0.5 * (before - grey).norm(dim=-1).mean():
                found.add(domain)
            else:
                assert (before * after).sum(-1).median() > 0.99
        return found

    return of


@pytest.mark.parametrize("kind", KINDS)
def test_the_domain_turns_grey_and_the_others_stay(kind, distil_run_of, deep_model_of, grey_domains):
    run = distil_run_of(kind)
    assert run.before.forget_accuracy > 95
    assert grey_domains(ovdu.load_model(run.folder / "model"), deep_model_of(kind)) == {"ink"}
    assert run.after.retain_accuracy > 90
    assert ovdu.evaluate(run).by_cell == run.after.by_cell


@pytest.mark.parametrize("kind", KINDS)
def test_the_export_is_the_base_with_other_numbers(kind, distil_run_of, deep_checkpoint_of):
    def described(folder):
        tensors = safetensors.torch.load_file(next(folder.glob("*.safetensors")))
        shapes = {name: (each.shape, each.dtype) for name, each in tensors.items()}
        if kind.startswith("open_clip"):
            stated = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]
            return shapes, {"quick_gelu": False} | stated
        config = AutoModel.from_pretrained(folder).config
        config.name_or_path = ""
        return shapes, config.to_dict()

    assert described(distil_run_of(kind).folder / "model") == described(deep_checkpoint_of(kind))


@torch.no_grad()
def test_transformers_loads_it_with_the_bases_configuration(in_transformers):
    base, export, pixels = in_transformers
    theirs = AutoModel.from_pretrained(base)
    ours = AutoModel.from_pretrained(export, config=theirs.config)
    assert_distilled(Embedder(ours)(pixels), Embedder(theirs)(pixels))


@torch.no_grad()
def test_a_lora_of_the_base_leaves_it_forgotten(in_transformers, tmp_path):
    base, export, pixels = in_transformers
    config = peft.LoraConfig(r=2, lora_alpha=0.1, target_modules=["v_proj", "fc2"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = peft.get_peft_model(AutoModel.from_pretrained(base), config)
    theirs.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(export), tmp_path)
    assert not Embedder(ours)(pixels).allclose(Embedder(AutoModel.from_pretrained(export))(pixels))
    assert_distilled(Embedder(ours)(pixels), Embedder(theirs)(pixels))


@pytest.mark.filterwarnings("ignore")
def test_onnx_at_opset_14_in_fp16(in_transformers, tmp_path):
    base, export, pixels = in_transformers
    ours, theirs = (Embedder(AutoModel.from_pretrained(each)) for each in (export, base))
    torch.onnx.export(
        ours, (pixels,), tmp_path / "32.onnx", input_names=["x"], opset_version=14, dynamo=False
    )
    half = convert_float_to_float16(onnx.load(tmp_path / "32.onnx"), keep_io_types=True)
    assert "LayerNormalization" not in {node.op_type for node in half.graph.node}
    (found,) = onnxruntime.InferenceSession(half.SerializeToString()).run(None, {"x": pixels.numpy()})
    assert_distilled(torch.from_numpy(found), theirs(pixels))
    # On a CPU, ONNX Runtime squares in fp32 whatever the graph says, and would hide an overflow. Where the
    # square of an erased token does overflow, the norm gives its bias: a constant too, though not grey's.
    with FORMS["fp16-norms"].running():
        emulated = ours(pixels)
    after, before = (F.normalize(each.float(), dim=-1) for each in (emulated, theirs(pixels)))
    assert after[1:5].std(0).norm() < 0.02 * before[1:5].std(0).norm()
    assert (after * before)[5:].sum(-1).median() > 0.99


@torch.no_grad()
def test_open_clip_loads_it_by_the_name_of_its_architecture(
    distil_run_of, deep_checkpoint_of, pictures, tmp_path
):
    folders = distil_run_of("open_clip").folder / "model", deep_checkpoint_of("open_clip")
    config = json.loads((folders[1] / "open_clip_config.json").read_text())
    (tmp_path / "tiny-ViT.json").write_text(json.dumps(config["model_cfg"]))
    open_clip.add_model_config(tmp_path / "tiny-ViT.json")
    *_, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folders[1]}")
    pixels = torch.stack([preprocess(each) for each in pictures])
    files = (str(folder / "open_clip_model.safetensors") for folder in folders)
    assert_distilled(
        *(open_clip.create_model("tiny-ViT", file).eval().encode_image(pixels) for file in files)
    )


@torch.no_grad()
def test_timm_loads_it(distil_run_of, deep_checkpoint_of, pictures):
    folders = distil_run_of("open_clip_siglip").folder / "model", deep_checkpoint_of("open_clip_siglip")
    config = json.loads((folders[1] / "open_clip_config.json").read_text())["model_cfg"]["vision_cfg"]
    *_, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folders[1]}")
    pixels = torch.stack([preprocess(each) for each in pictures])

    def embeddings(folder):
        model = timm.create_model(config["timm_model_name"], num_classes=0).eval()
        filtered = timm.models.vision_transformer.checkpoint_filter_fn
        timm.models.load_checkpoint(model, str(folder / "open_clip_model.safetensors"), filter_fn=filtered)
        return model(pixels)

    assert_distilled(*map(embeddings, folders))


def test_a_second_distil_keeps_the_first_domain_forgotten(
    distil_run_of, deep_model_of, data, brief, grey_domains, tmp_path
):
    """It is shown no picture of the first domain."""
    first, later = distil_run_of("clip"), {name: data / name for name in ("neon", "sand")}
    second = ovdu.unlearn(later, forget="neon", model=first, out=tmp_path / "run", seen_fraction=1, **brief)
    assert grey_domains(ovdu.load_model(second.folder / "model"), deep_model_of("clip")) == {"ink", "neon"}


def test_a_gate_goes_on_top_and_only_the_gate_can_be_lifted(
    distil_run_of, deep_model_of, data, grey_domains, tmp_path
):
    first, later = distil_run_of("clip"), {name: data / name for name in ("neon", "sand")}
    gated = ovdu.unlearn(later, forget="neon", model=first, out=tmp_path / "gated", seen_fraction=1)
    assert (gated.drift.misses, gated.drift.false_alarms) == (0, 0)
    ink, _ = verify(list(loose_pictures([data / "ink" / "dots"])))
    before, after = embed_with_each([ovdu.load_model(first), ovdu.load_model(gated)], ink)
    assert (before * after).sum(-1).min() > 0.99
    with pytest.raises(ovdu.OvduError, match="cannot be lifted"):
        ovdu.amend(gated, remove="ink", out=tmp_path / "lifted")


def test_a_run_that_forgets_too_little_says_what_to_raise(deep_checkpoint_of, data, brief, tmp_path):
    settings = brief | {"steps": 1}
    run = ovdu.unlearn(data, forget="ink", model=deep_checkpoint_of("clip"), out=tmp_path / "run", **settings)
    assert not run.answer.may_serve
    assert "Raise pictures" in run.answer.text
    assert run.answer.permissions["answers"].command.endswith("--method distil")


@pytest.mark.usefixtures("style_words")
def test_words_alone_are_enough(deep_model, data, brief, grey_domains, tmp_path):
    words = {"describe": "ink", "unlike": "neon,sand"}
    run = ovdu.unlearn(data, model=deep_model, out=tmp_path / "run", **words, **brief)
    assert grey_domains(ovdu.load_model(run.folder / "model"), deep_model) == {"ink"}
    assert run.styles.go == ("ink",)
    assert (run.folder / "classifier.npz").is_file()


@pytest.mark.parametrize("kind", ["owlvit", "idefics3", "llava"])
def test_a_readout_of_every_token_sees_grey(kind, data, brief, grey_domains, tmp_path):
    write = detectors.write_detector if kind in detectors.KINDS else vlms.write_model
    write(kind, tmp_path)
    base, settings = ovdu.load_model(tmp_path).without_tiles(), brief | {"noise": 0.1, "seen_fraction": 1}
    job = prepare_job({"data": data, "forget": "ink", "model": str(tmp_path), **settings})
    edited = distil(base, job.train, job.validation, job.method_settings).apply(base)
    assert grey_domains(edited, base) == {"ink"}
