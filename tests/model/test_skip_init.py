"""Skipping the random initialisation that a checkpoint would overwrite."""

import pytest
import torch

import runner


@pytest.mark.parametrize("unsaved", [None, "layer", "projection"])
def test_init_is_skipped_only_if_the_checkpoint_holds_every_random_tensor(register, unsaved):
    was_initialised = []

    class Wide(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1000, 1000)
            torch.nn.init.xavier_uniform_(self.layer.weight)
            self.unsaved = [torch.nn.Linear(4, 4).weight] if unsaved == "layer" else []
            self.unsaved += [torch.randn(4)] if unsaved == "projection" else []
            was_initialised.append(bool(self.layer.weight.any()))

        def forward(self, inputs):
            return self.layer(inputs)

    register("model", Wide)
    torch.manual_seed(3)
    torch.save((saved := Wide()).state_dict(), "wide.pth")
    model = runner.load_predictor(weights="wide.pth", model="Wide", seed=3).model
    assert torch.equal(model.layer.weight, saved.layer.weight)
    assert was_initialised[1:] == ([False, True] if unsaved else [False])
    assert all(map(torch.equal, model.unsaved, saved.unsaved))
