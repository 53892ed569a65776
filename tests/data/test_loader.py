"""The `batch_maker` hook, with which a training set generates whole batches on the device."""

import pytest
import torch
from torch import nn

from runner import Sample
from support import same_weights

RUN = "--task generic --model Line --loss MSELoss --training_dataset Points -b 2 --accumulate 2"


class Line(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)


@pytest.fixture
def calls(register):
    """Register the components, and return a list that gets each generated batch's indices."""
    made = []

    class Points:
        def __init__(self, batched: bool = True):
            self.batched = batched

        def __len__(self):
            return 9

        def __getitem__(self, index):
            return torch.rand(3), torch.tensor([float(index)])

        def batch_maker(self, device):
            def make(indices, seeds):
                made.append(indices)
                inputs = [torch.rand(3, generator=torch.Generator().manual_seed(s)) for s in seeds]
                return Sample(
                    torch.stack(inputs).to(device), torch.tensor(indices)[:, None].float()
                )

            return make if self.batched else None

    register("model", Line)
    register("dataset", Points)
    return made


def test_batch_maker_gets_the_same_indices_and_seeds_as_workers_even_on_resume(
    cli, calls, signal_at
):
    cli(RUN, "--total_epochs 2 --training_dataset_batched false --save workers")
    assert not calls
    assert cli.attempt(RUN, "--total_epochs 2", signal_at(1)).status == 143
    cli("--resume work")
    assert {*map(len, calls)} == {2}
    assert same_weights("workers/Line_checkpoint.pth.tar", "work/Line_checkpoint.pth.tar")


def test_validation_does_not_use_batch_maker(cli, calls):
    cli("--evaluate --task generic --model Line --loss MSELoss --validation_dataset Points")
    assert not calls
