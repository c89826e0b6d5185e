import json
import os
import shutil
import zipfile

import open_clip
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import ovdu
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.predictions import text_features
from ovdu.models.devices import choose_device, without_tf32
from ovdu.runs.checkpoint import save_checkpoint
from tests.plain import load_plain
from tests.tiny import CLASSES, KINDS


@pytest.fixture
def copy_of(checkpoint_of, tmp_path):
    return lambda kind: shutil.copytree(checkpoint_of(kind), tmp_path / kind)


def weights_file(folder):
    return next(folder.glob("*.safetensors"))


def rewrite_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def saved(model, folder):
    folder.mkdir()
    save_checkpoint(folder, model, "float32")
    return folder


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_half_precision_checkpoint_is_edited_and_exported_in_fp32(kind, dtype, copy_of, tmp_path):
    folder = copy_of(kind)
    half = transformers.AutoModel.from_pretrained(folder, dtype=dtype)
    half.save_pretrained(folder)
    for place, source in enumerate((folder, half)):
        model = ovdu.load_model(source, device="cpu")
        exported = load_plain(saved(model, tmp_path / str(place))).module
        assert {tensor.dtype for tensor in (*model.weights.values(), *exported.parameters())} == {
            torch.float32
        }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["a tensor is missing", "a shape is wrong", "truncated", "no file"])
def test_faulty_weights_are_refused_and_never_made_up(kind, fault, copy_of):
    file = weights_file(copy_of(kind))
    tensors = safetensors.torch.load(file.read_bytes())
    name = max(tensors, key=lambda name: tensors[name].numel())
    if fault == "no file":
        file.unlink()
    elif fault == "truncated":
        file.write_bytes(file.read_bytes()[:-100])
    else:
        removed = tensors.pop(name)
        safetensors.torch.save_file(tensors | ({name: removed[1:]} if "shape" in fault else {}), file)
    with pytest.raises(ovdu.OvduError, match=kind):
        ovdu.load_model(file.parent)


@pytest.mark.parametrize(
    ("kind", "pickle"), [("siglip", None), ("clip", "pytorch_model.bin"), ("open_clip", None)]
)
def test_weights_saved_from_a_compiled_model_load_and_export_plainly(
    kind, pickle, copy_of, model_of, tmp_path
):
    file = weights_file(copy_of(kind))
    plain = safetensors.torch.load(file.read_bytes())
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in plain.items()}
    file.unlink()
    (torch.save if pickle else safetensors.torch.save_file)(compiled, file.with_name(pickle or file.name))
    model = ovdu.load_model(file.parent, device="cpu")
    assert model.fingerprint == model_of(kind).fingerprint
    assert safetensors.torch.load_file(weights_file(saved(model, tmp_path / "out"))).keys() == plain.keys()


def test_a_compiled_module_in_memory_loads(checkpoint, model):
    module = transformers.AutoModel.from_pretrained(checkpoint)
    module.vision_model = torch.compile(module.vision_model, backend="eager")
    assert ovdu.load_model(torch.compile(module, backend="eager")).fingerprint == model.fingerprint


def test_an_image_encoder_alone_is_refused_for_its_missing_text_tower(copy_of, tmp_path):
    whole = copy_of("clip")
    encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(whole, projection_dim=32)
    encoder.save_pretrained(tmp_path / "encoder")
    weights_file(whole).unlink()  # and not overwritten: the encoder maps it
    shutil.copy(weights_file(tmp_path / "encoder"), whole)
    for given in (tmp_path / "encoder", encoder, whole):
        with pytest.raises(ovdu.OvduError, match="without its text tower"):
            ovdu.load_model(given)


def test_a_linked_model_loads_and_a_link_to_nothing_is_named(copy_of, model, tmp_path):
    folder, link = copy_of("siglip"), tmp_path / "link"
    link.symlink_to(folder)
    file = weights_file(folder)
    file.symlink_to(file.rename(tmp_path / "blob"))
    assert ovdu.load_model(link).fingerprint == model.fingerprint
    for gone in (tmp_path / "blob", folder):
        gone.rename(gone.with_suffix(".moved"))
        with pytest.raises(ovdu.OvduError, match=f"is a link to {gone}, which is not there"):
            ovdu.load_model(link)


@pytest.mark.parametrize("model_type", ["siglip2", "blip", "vit"])
def test_another_transformers_architecture_is_refused_by_name(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ovdu.OvduError, match=f"Cannot edit the architecture '{model_type}'"):
        ovdu.load_model(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"layers": [1, 1, 1, 1], "width": 8, "head_width": 8}, {"pool_type": "avg"}, {"ls_init_value": 0.1}],
    ids=["resnet", "average pool", "layer scale"],
)
def test_another_open_clip_architecture_is_refused_by_name(change, copy_of):
    folder = copy_of("open_clip")
    weights_file(folder).unlink()
    rewrite_json(folder / "open_clip_config.json", lambda c: c["model_cfg"]["vision_cfg"].update(change))
    state = open_clip.create_model(f"local-dir:{folder}").state_dict()
    safetensors.torch.save_file(state, folder / "open_clip_model.safetensors")
    with pytest.raises(ovdu.OvduError, match=f"Cannot edit the architecture '.*{folder.name}'"):
        ovdu.load_model(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./no/such/folder", "no model folder"),
        ("open_clip:ViT-B16/openai", "Did you mean 'ViT-B-16'"),
        ("open_clip:ViT-B-16/opnai", "Did you mean 'openai'"),
        ("open_clip:coca_ViT-B-32/laion2b_s13b_b90k", "Cannot edit the architecture 'coca_ViT-B-32'"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(ovdu.OvduError, match=message):
        ovdu.load_model(name)


def test_an_absent_device_is_refused_with_those_present():
    with pytest.raises(ovdu.OvduError, match="one of: cpu"):
        choose_device("cuda:99")


def test_tf32_is_off_inside_and_as_the_caller_had_it_afterwards():
    def convolutions():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    with without_tf32(torch.device("cuda")):
        assert not convolutions()
    assert convolutions()


def test_a_checkpoints_own_code_is_not_run(copy_of, model, tmp_path):
    folder = copy_of("siglip")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoProcessor"), "custom.Custom")
    for name in ("config.json", "processor_config.json"):
        rewrite_json(folder / name, lambda config: config.update(auto_map=classes))
    assert ovdu.load_model(folder).fingerprint == model.fingerprint
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_that_needs_its_own_code_is_refused_without_a_question(copy_of, tmp_path, monkeypatch):
    folder = copy_of("open_clip")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    rewrite_json(folder / "tokenizer_config.json", lambda config: config.update(custom))
    monkeypatch.setattr("builtins.input", lambda question: "y")
    with pytest.raises(ovdu.OvduError, match="code of its own"):
        ovdu.load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "name"), [("siglip", "pytorch_model.bin"), ("open_clip", "open_clip_pytorch_model.bin")]
)
def test_a_pickle_may_hold_tensors_and_nothing_that_runs(kind, name, copy_of, model_of, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = weights_file(copy_of(kind))
    tensors = safetensors.torch.load(file.read_bytes())
    file.unlink()
    torch.save(tensors, file.with_name(name))
    assert ovdu.load_model(file.parent).fingerprint == model_of(kind).fingerprint
    torch.save(tensors | {"extra": MakesAFolder()}, file.with_name(name))
    with pytest.raises(ovdu.OvduError, match="more than tensors"):
        ovdu.load_model(file.parent)
    assert not (tmp_path / "ran").exists()


def test_fixed_resolution_siglip_2_runs_as_in_transformers(checkpoint, job, tmp_path):
    """It has SigLIP's model type and Gemma's tokenizer. In so400m, the patches do not fill the picture."""
    letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁.abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.GemmaTokenizer(
        {letter: index for index, letter in enumerate(letters)}, [], padding_side="right", model_max_length=32
    )
    images = transformers.AutoImageProcessor.from_pretrained(checkpoint)
    transformers.SiglipProcessor(images, tokenizer).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.vision_config.patch_size = 14
    transformers.SiglipModel(config).save_pretrained(tmp_path)

    model, plain, samples = ovdu.load_model(tmp_path, device="cpu"), load_plain(tmp_path), job.split.test[:2]
    assert_close(embed(model, samples), plain.embed(samples))
    assert_close(text_features(model, CLASSES, ["A Photo of a {}."]), plain.text())


@pytest.fixture
def tagged(tmp_path, monkeypatch):
    """An open_clip architecture with CLIP's own tokenizer, and a tag that was trained with QuickGELU."""
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 16, "head_width": 8, "patch_size": 8},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
    }
    file = tmp_path / "weights.safetensors"
    tag = open_clip.pretrained._slpcfg(file=str(file), quick_gelu=True)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny-quickgelu", config | {"quick_gelu": True})
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"first": tag})
    safetensors.torch.save_file(open_clip.create_model("Tiny").state_dict(), file)
    return file


def test_a_tags_quick_gelu_and_preprocessing_are_used_and_exported(tagged, job, tmp_path):
    model, samples = ovdu.load_model("open_clip:Tiny/first", device="cpu"), job.split.test[:2]
    exported = load_plain(saved(model, tmp_path / "exported"))
    assert isinstance(
        exported.module.visual.transformer.resblocks[0].mlp.gelu, open_clip.transformer.QuickGELU
    )
    assert tuple(exported.module.visual.preprocess_cfg["mean"]) == (0.5, 0.5, 0.5)
    assert_close(embed(model, samples), exported.embed(samples))
    assert_close(text_features(model, CLASSES, ["a photo of a {}."]), exported.text())


def test_a_tag_can_be_run_with_gelu_as_the_paper_did(tagged):
    by_tag, by_file = (ovdu.load_model(f"open_clip:Tiny/{weights}") for weights in ("first+gelu", tagged))
    assert (by_tag.keys, by_tag.readout_key) == (by_file.keys, by_file.readout_key)


def test_a_lone_file_gets_its_architectures_preprocessing_and_a_warning_of_gelu(tagged, warned):
    by_file, by_tag = (ovdu.load_model(f"open_clip:Tiny/{weights}") for weights in (tagged, "first"))
    assert by_file.library.preprocessing == by_tag.library.preprocessing
    assert "Tiny-quickgelu" in warned[0]
    assert by_file.fingerprint == by_tag.fingerprint
    assert by_file.keys[1] != by_tag.keys[1]
    assert by_file.readout_key != by_tag.readout_key


def test_where_tags_disagree_a_lone_file_needs_a_tag_or_its_configuration(tagged, monkeypatch, warned):
    def load(weights):
        model = ovdu.load_model(f"open_clip:Tiny/{weights}")
        activation = model.library.vision.transformer.resblocks[0].mlp.gelu
        return model.library.vision.preprocess_cfg["mean"][0], type(activation).__name__

    monkeypatch.setitem(open_clip.pretrained._PRETRAINED["Tiny"], "second", open_clip.pretrained._mccfg())
    file = shutil.copy(tagged, tagged.with_name("a+b.safetensors"))
    with pytest.raises(ovdu.OvduError, match=r"differ in mean, std.*\+TAG.*first, second"):
        load(file)
    assert load(f"{file}+first") == (0.5, "QuickGELU")
    assert load(f"{file}+first+gelu") == (0.5, "GELU")
    assert load(f"{file}+second") == (0, "GELU")

    stated = {
        "model_cfg": open_clip.get_model_config("Tiny-quickgelu"),
        "preprocess_cfg": {"mean": [0.25] * 3},
    }
    (config := tagged.with_name("open_clip_config.json")).write_text(json.dumps(stated))
    assert load(file) == (0.25, "QuickGELU")
    assert not warned
    rewrite_json(config, lambda content: content["model_cfg"]["vision_cfg"].update(image_size=64))
    with pytest.raises(ovdu.OvduError, match="image_size is 64 and not 32"):
        load(file)


def test_a_torchscript_archive_is_refused_as_one(tagged):
    with zipfile.ZipFile(file := tagged.with_name("ViT.pt"), "w") as archive:
        archive.writestr("ViT/constants.pkl", "")
    for name in (f"open_clip:Tiny/{file}", file):
        with pytest.raises(ovdu.OvduError, match=r"TorchScript archive.*use its tag"):
            ovdu.load_model(name)


def test_a_warning_from_loading_is_in_the_record_of_a_later_run(tagged, data, tmp_path):
    model = ovdu.load_model(f"open_clip:Tiny/{tagged}")
    quick = {"shots": 1, "test_per_cell": 1, "method": "tms", "steps": 1}
    run = ovdu.unlearn(data, forget="ink", model=model, out=tmp_path / "run", **quick)
    assert sum("Tiny-quickgelu" in each for each in run.warnings) == 1


def test_a_module_in_memory_that_lacks_something_says_what_to_pass(checkpoint_of):
    with pytest.raises(ovdu.OvduError, match="architecture="):
        ovdu.load_model(load_plain(checkpoint_of("open_clip")).module)
    config = transformers.SiglipConfig.from_json_file(checkpoint_of("siglip") / "config.json")
    with pytest.raises(ovdu.OvduError, match="processor"):
        ovdu.load_model(transformers.SiglipModel(config))
    with pytest.raises(ovdu.OvduError, match="Cannot edit the architecture 'Linear'"):
        ovdu.load_model(torch.nn.Linear(1, 1))
