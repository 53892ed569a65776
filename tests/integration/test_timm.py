"""Tests against the real timm library, with seeded weights instead of downloaded ones."""

import pytest
import timm
import torch
from safetensors.torch import save_file

import runner

VIT = "vit_tiny_patch16_224"


@pytest.fixture
def published(monkeypatch):
    torch.manual_seed(0)
    save_file(timm.create_model(VIT).state_dict(), "hub.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *place: "hub.safetensors")
    return {"file": "hub.safetensors", "custom_load": False}


@pytest.mark.parametrize("size", [224, 96])
def test_a_vit_at_any_size_has_the_weights_that_timm_gives_it(cli, published, size):
    cli(f"export a.safetensors --model timm --model_name {VIT} --pretrained --image_size {size}")
    ours = runner.load_model("a.safetensors").state_dict()
    theirs = timm.create_model(VIT, True, pretrained_cfg_overlay=published, img_size=size)
    torch.testing.assert_close(ours, theirs.state_dict(), rtol=0, atol=0)


def test_a_vit_at_another_size_is_fine_tuned_on_other_classes(cli, published):
    data = "--training_dataset Shapes --training_dataset_length 4 --skip_validation -nw 0"
    screen = cli(
        f"--model timm --model_name {VIT} --pretrained --image_size 32 --total_epochs 1", data
    )
    assert "start anew: head.weight, head.bias" in screen.out
    assert runner.load_model("work").pos_embed.shape == (1, 1 + 2 * 2, 192)


def test_the_weights_of_another_model_are_refused(cli, published):
    flags = "--model timm --model_name vit_small_patch16_224 --weights hub.safetensors"
    assert "do not fit" in cli.refusal("export a.safetensors", flags)
