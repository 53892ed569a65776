import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import runner
from runner_classify import models
from support import result

# As torchvision and the papers count them.
PARAMETER_COUNTS = [
    (models.resnet18, 11_689_512),
    (models.resnet34, 21_797_672),
    (models.resnet50, 25_557_032),
    (models.resnet101, 44_549_160),
    (models.resnet152, 60_192_808),
    (models.resnext50_32x4d, 25_028_904),
    (models.resnext101_32x8d, 88_791_336),
    (models.CifarResNet, 272_474),
    (models.WideResNet, 36_479_194),
    (models.ResNeXt29, 34_426_698),
]


@pytest.mark.parametrize(("model", "count"), PARAMETER_COUNTS)
def test_parameter_counts(model, count):
    with torch.device("meta"):
        assert sum(map(torch.numel, model().parameters())) == count


@pytest.mark.parametrize(
    "flags",
    [
        "resnet18 --image_size 32",
        "WideResNet --model_depth 10 --model_width 1 --model_dropout 0.1",
        "ResNeXt29 --model_cardinality 2 --model_width 2 --image_size 8",
    ],
)
def test_the_models_pass_runner_check(cli, flags):
    assert "for --task classify" in cli("check --model", flags).out


def test_pretrained_resnet18_matches_timm(cli, shared):
    try:
        predictor = runner.load_predictor(model="resnet18", pretrained=True)
    except runner.UserError as error:
        if "download failed" not in str(error):
            raise
        pytest.skip("needs timm/resnet18.a1_in1k from Hugging Face")
    frame = torch.tensor(
        np.asarray(Image.open(shared / "parity/frames/frame_1.png").convert("RGB"))
    )
    logits = predictor(frame.permute(2, 0, 1)[None].float())
    expected = np.load(shared / "parity/resnet18.a1_in1k.npz")["logits"]
    assert np.abs(logits.numpy() - expected).max() < 1e-3
    samples = shared / "data/classification/imagenet_samples"
    cli("--evaluate --model resnet18 --pretrained -nw 0 --validation_dataset_root", samples)
    assert (result()["metrics"]["top1"], result()["metrics"]["top5"]) == (78, 94)


@pytest.fixture
def fake_timm(monkeypatch):
    """Mock timm: one model with an unusual head name, and pretrained weights of seven classes."""

    def create_model(name, num_classes, img_size):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * img_size**2, 4), nn.Linear(4, num_classes))

    described = SimpleNamespace(
        **{"hf_hub_id": "timm/flat.a", "hf_hub_filename": None, "tag": "a", "license": "MIT"},
        **{"input_size": (3, 8, 8), "fixed_input_size": True, "crop_pct": 0.9, "num_classes": 7},
        **{"interpolation": "bicubic", "mean": (0.5,) * 3, "std": (0.25,) * 3, "label_names": None},
    )
    library = SimpleNamespace(
        create_model=create_model,
        is_model="flat".__eq__,
        list_models=lambda: ["flat"],
        models=SimpleNamespace(get_pretrained_cfg=lambda name: described),
    )
    monkeypatch.setitem(sys.modules, "timm", library)
    published = create_model("flat", 7, 8)
    torch.save(published.state_dict(), "hub.pth")
    files = {("timm/flat.a", "model.safetensors"): "hub.pth"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *place: files[place])
    return published, described


def test_timm_weights_bring_their_preprocessing_and_get_a_new_head(cli, fake_timm):
    flags = "--training_dataset Shapes --training_dataset_length 4 --total_epochs 1 -nw 0"
    screen = cli("--model timm --model_name flat --pretrained --optimizer_lr 0", flags)
    assert "start anew: 2.weight, 2.bias" in screen.out
    predictor = runner.load_predictor(weights="work")
    assert predictor.settings.items() >= {"image_size": 8, "std": [0.25] * 3}.items()
    assert torch.equal(predictor.model[1].weight, fake_timm[0][1].weight)
    assert predictor.model[2].out_features == 6
    assert "hf://timm/flat.a" in cli("inspect work").out


def test_a_missing_model_download_or_library_is_explained(cli, fake_timm, monkeypatch):
    command = "--evaluate --model timm --pretrained --model_name"
    assert "did you mean flat?" in cli.refusal(command, "flta")
    assert "timm has no model hf-hub:" in cli.refusal(command, "hf-hub:someone/else")
    fake_timm[1].hf_hub_id = "timm/absent"
    assert "the download failed" in cli.refusal(command, "flat")
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in cli.refusal(command, "flat")


def test_the_advice_after_a_failed_download_keeps_the_preprocessing(cli, fake_timm, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "cache")
    fake_timm[1].hf_hub_id = "timm/absent"
    command = "export a.safetensors --model timm --model_name flat --pretrained"
    place = Path(cli.refusal(command).rpartition("save it as ")[2])
    assert place == Path("cache/hub/checkpoints/timm--absent--model.safetensors")
    place.parent.mkdir(parents=True)
    save_file(fake_timm[0].state_dict(), place)
    cli(command)
    assert runner.load_predictor(weights="a.safetensors").settings["std"] == [0.25] * 3
