"""Batches from a `collate_fn`, and samples drawn by their weights."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import runner
from runner.builtin.generic import GenericTask
from support import Constant, same_weights, write_plugin

RUN = "--task generic --model Sum --loss MSELoss --training_dataset Texts -b 4 --total_epochs 2"
SEEN = []


class Sum(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, tokens):
        SEEN.append(tokens)
        return super().forward(tokens.sum(1, keepdim=True))


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(index + 1), float(index)


class PaddedTexts(Texts):
    def __getitem__(self, index):
        return "a" * (index + 1)

    def collate_fn(self, texts):
        tokens = pad_sequence([torch.ones(len(text)) for text in texts], batch_first=True)
        return {"tokens": tokens, "labels": [len(text) - 1.0 for text in texts]}


@pytest.fixture(autouse=True)
def components(isolated):
    SEEN.clear()
    for each in (Sum, Texts, PaddedTexts):
        runner.register(each)


def test_ragged_samples_without_a_collate_fn_get_a_warning(cli):
    assert "samples differ in shape" in cli(RUN, "-nw 0").err
    assert {len(batch) for batch in SEEN} == {1}


def test_a_dataset_s_collate_fn_gets_the_raw_items(cli):
    screen = cli(RUN, "--training_dataset PaddedTexts --validation_dataset PaddedTexts -nw 0")
    assert {len(batch) for batch in SEEN} == {4} and not screen.err
    cli(RUN, "--training_dataset PaddedTexts -nw 2 --save workers")
    assert same_weights("work/Sum_checkpoint.pth.tar", "workers/Sum_checkpoint.pth.tar")
    assert "by its collate_fn" in cli("check --task generic --dataset PaddedTexts").out


def test_a_collate_fn_from_a_flag_has_flags_and_is_restored(cli):
    write_plugin("""
        import torch

        def pad(items, width: int = 8):
            rows = [torch.cat([tokens, torch.zeros(width - len(tokens))]) for tokens, _ in items]
            return torch.stack(rows), torch.tensor([label for _, label in items])
    """)
    cli(RUN, "--collate_fn pad --collate_fn_width 11 --validation_dataset Texts -nw 0")
    cli("--evaluate --resume work --collate_fn pad -b 4 -nw 0")
    assert {batch.shape for batch in SEEN} == {(4, 11)}


def test_a_vision_task_prepares_each_row_of_a_collated_batch(cli, register):
    class Pairs(Texts):
        def __getitem__(self, index):
            return torch.zeros(3, 2, 8, 8 + index), torch.ones(2, 8, 8 + index)

        @staticmethod
        def collate_fn(items):
            return [
                torch.stack([part[..., :8] for part in parts]) for parts in zip(*items, strict=True)
            ]

    class Unfit(Pairs):
        collate_fn = staticmethod(lambda items: ("text", 1))

    for each in (Constant, Pairs, Unfit):
        runner.register(each)
    flags = "--model Constant --crop_size -1 -1 -b 4 -nw 0 --total_epochs 1 --training_dataset"
    assert "differ in shape" not in cli(flags, "Pairs").err
    assert "the collate_fn of Unfit is not used" in cli(flags, "Unfit").err


class Weighted(Texts):
    def __init__(self, weights: list[float]):
        self.sampling_weights = weights

    def __getitem__(self, index):
        return torch.tensor([float(index)]), 0.0


def test_samples_are_drawn_by_their_weights(cli):
    runner.register(Weighted)
    flags = f"{RUN} -nw 0 -b 8 --training_dataset Weighted --training_dataset_weights"
    cli(flags, "3 1 0 0 0 0 0 0 --total_epochs 50 --no_checkpoints")
    drawn = Counter(torch.cat(SEEN).flatten().tolist())
    assert drawn.keys() == {0, 1} and drawn[0] / 400 == pytest.approx(0.75, abs=0.06)
    for bad in ("1 1", "0 0 0 0 0 0 0 0", "1 1 1 1 1 1 1 -1"):
        assert "are not used: they must be 8 numbers" in cli(flags, bad).err


def test_torch_s_wrappers_keep_a_dataset_s_hooks(cli):
    padded, weighted = PaddedTexts(), Weighted([0, 0, 1, 0, 0, 0, 0, 1])
    wrapped = torch.utils.data.Subset(padded + padded, range(4, 12))
    runner.register(lambda: wrapped, kind="dataset", name="Wrapped")
    cli(RUN, "--training_dataset Wrapped -nw 0")
    assert {len(batch) for batch in SEEN} == {4}
    SEEN.clear()
    wrapped = torch.utils.data.Subset(weighted, [5, 6, 7, 0])
    cli(RUN, "--training_dataset Wrapped -nw 0")
    assert set(torch.cat(SEEN).flatten().tolist()) == {7}


def test_a_task_that_reads_the_samples_itself_does_without_the_collate_fn(cli):
    class Reading(GenericTask):
        def read_sample(self, dataset, index, phase, step_seed):
            return runner.Sample(torch.full((1,), 5.0), torch.zeros(1))

    runner.register(Reading)
    runner.register(type("Zipped", (Texts,), {"collate_fn": staticmethod(list)}))
    screen = cli(RUN, "--task Reading --training_dataset Zipped -nw 0")
    assert "is not used" in screen.err and torch.cat(SEEN).eq(5).all()
