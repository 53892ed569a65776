"""Streams: every sample once, across workers and processes, and a resume at the same sample."""

from pathlib import Path

import numpy as np
import pytest
import torch

from support import logged, on_two_ranks, result, same_weights, weights, write_plugin

PLUGIN = """
    import os, random, signal
    import torch
    import torch.distributed as dist
    from torch import nn

    def item(number):
        return torch.tensor([float(number)]), number / 10

    class Net(nn.Sequential):
        def __init__(self, norm: bool = False):
            super().__init__(nn.BatchNorm1d(1) if norm else nn.Identity(), nn.Linear(1, 1))

        def forward(self, x):
            with open(f"seen-{self.training}", "a") as file:
                file.write("".join(f"{int(number)} " for number in x.flatten()))
            return super().forward(x)

    class Plain(torch.utils.data.IterableDataset):
        def __init__(self, size: int = 23):
            self.size = size

        def __iter__(self):
            return map(item, range(self.size))

    class Shuffled(Plain):
        def __iter__(self):
            return map(item, random.sample(range(self.size), self.size))

    class Sized(Shuffled):
        def __len__(self):
            return self.size

    class Sharded(Plain):
        def __iter__(self):
            shards = [range(0, 14), range(14, 19), range(19, 21), range(21, 23)]
            info = torch.utils.data.get_worker_info()
            for shard in shards[info.id :: info.num_workers] if info else shards:
                yield from map(item, shard)

    class ByRank(Plain):
        def __init__(self):
            self.numbers = range(23)[dist.get_rank() :: dist.get_world_size()]

        def __iter__(self):
            return map(item, self.numbers[int(os.environ["RANK"]) :: dist.get_world_size()])

    class Unseeded(Plain):
        def __iter__(self):
            return map(item, random.SystemRandom().sample(range(self.size), self.size))

    class OwnGenerator(Plain):
        def __init__(self):
            self.generator = random.Random(0)

        def __iter__(self):
            return map(item, self.generator.sample(range(23), 23))

    class SeededByWorker(Plain):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return map(item, random.Random(worker.id if worker else 0).sample(range(23), 23))

    class Drawn(Plain):
        def __iter__(self):
            left = list(range(23))
            while left:
                yield item(left.pop(random.randrange(len(left))))

    class Stateful(Plain):
        next = 0

        def __iter__(self):
            while self.next < self.size:
                self.next += 1
                yield item(self.next - 1)

        def state_dict(self):
            return {"next": self.next}

        def load_state_dict(self, state):
            self.next = state["next"]

    class Buffered(Stateful):
        def __iter__(self):
            items = super().__iter__()
            while buffer := [each for _, each in zip(range(5), items)]:
                yield from reversed(buffer)

    class Broken(Stateful):
        def load_state_dict(self, state):
            raise IndexError

    class StopAt:
        def __init__(self, step: int):
            self.step = step

        def logged(self, record):
            if (record.phase, record.step) == ("training", self.step):
                signal.raise_signal(signal.SIGTERM)
"""
RUN = "--task generic --model Net --loss MSELoss --metrics MAE -b 4 --total_epochs 1 --devices cpu"
ALL = list(range(23))
LATEST = "Net_checkpoint.pth.tar"


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(PLUGIN)


def seen(training=True):
    """Return the samples that the model has had since the last call."""
    path = Path(f"seen-{training}")
    numbers = [int(word) for word in path.read_text().split()]
    path.unlink()
    return numbers


def on(name):
    return f"{RUN} --training_dataset {name} --validation_dataset {name}"


@pytest.mark.parametrize(
    "name", ["Plain", "Shuffled", "Sharded", "Stateful", "Unseeded", "SeededByWorker"]
)
@pytest.mark.parametrize("workers", [0, 3])
def test_an_epoch_has_every_sample_once(cli, name, workers):
    screen = cli(on(name), f"-nw {workers}")
    assert sorted(seen()) == sorted(seen(training=False)) == ALL
    assert result()["samples"] == 23
    assert ("may repeat or miss samples" in screen.err) == (name == "Unseeded")


@pytest.mark.parametrize("name", ["Shuffled", "OwnGenerator"])
def test_a_shuffle_differs_between_epochs(cli, name):
    cli(on(name), "-nw 0 --total_epochs 2")
    numbers = seen()
    assert numbers[:23] != numbers[23:] and sorted(numbers[23:]) == ALL


@pytest.mark.parametrize("flags", ["", "--accumulate 2"])
def test_a_lone_last_sample_joins_the_batch_before_it(cli, flags):
    cli(on("Plain"), "-nw 0 --training_dataset_size 13 --model_norm", flags)
    assert seen() == list(range(13))


@pytest.mark.parametrize(
    ("name", "flags", "skips"),
    [
        ("Shuffled", "-nw 0", True),
        ("Sharded", "-nw 2", True),
        ("Stateful", "-nw 2", False),
        ("Buffered", "-nw 0", True),
        ("Broken", "-nw 0", True),
        ("Sized", "-nw 2 --scheduler WarmupCosine", True),
        ("Shuffled", "-nw 0 --train_n_batches 4 --total_epochs 4 --scheduler WarmupCosine", True),
    ],
)
def test_a_resume_goes_on_at_the_same_sample(cli, name, flags, skips):
    flags = f"{on(name)} --total_epochs 2 {flags}"
    cli(flags, "--save whole")
    unbroken = seen()
    assert cli.attempt(flags, "--callback StopAt --callback_step 3").status == 143
    resumed = cli.attempt("--resume --callback_step 6")
    assert resumed.status == 143 and ("Skipping" in resumed.out) == skips
    cli("--resume --callback none")
    assert seen() == unbroken and same_weights(f"whole/{LATEST}", f"work/{LATEST}")


def test_a_stream_goes_on_across_epochs_of_a_fixed_length(cli):
    cli(on("Plain"), "-nw 0 --train_n_batches 2 --total_epochs 4")
    assert seen() == [*ALL, *range(8)]


def test_a_schedule_needs_the_length_of_a_stream(cli):
    flags = f"{on('Plain')} -nw 0 --scheduler WarmupCosine --total_epochs 9"
    assert "give --train_n_batches" in cli.refusal(flags)
    cli(flags, "--total_steps 10")
    rates = [row["lr"] for row in logged(phase="training")]
    assert len(rates) == 10 and rates[-1] < max(rates) / 10


def test_inference_numbers_the_samples_by_their_position(cli):
    cli(on("Plain"), "-nw 0")
    cli("--inference --weights work --inference_dataset Sharded -nw 3 --inference_batch_size 4")
    saved = [np.load(path).item() for path in sorted(Path("work").rglob("0*.npy"))]
    trained = weights(f"work/{LATEST}")
    expected = torch.arange(23) * trained["1.weight"].item() + trained["1.bias"].item()
    assert saved == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_stream_can_be_checked_but_not_mixed_or_empty(cli):
    assert "first 6 samples are checked" in cli("check --task generic --dataset Plain").out
    assert "Give its shuffle a seed" in cli.attempt("check --task generic --dataset Unseeded").out
    assert "cannot be mixed" in cli.refusal(on("Plain"), "--training_dataset2 Plain")
    assert "the dataset is empty" in cli.refusal(on("Plain"), "--training_dataset_size 0")


@pytest.mark.slow
def test_two_processes_with_uneven_shards_train_on_every_sample_once():
    others = "--validation_dataset ByRank --validation_dataset2 Shuffled"
    on_two_ranks(
        f"{RUN} --training_dataset Sharded {others} -nw 2 --optimizer SGD --optimizer_lr 1e-3"
    )
    assert sorted(seen()) == ALL and sorted(seen(training=False)) == sorted(2 * ALL)

    # The first process has shards 0 and 1, and the second runs out after two steps.
    steps = [
        [0, 1, 2, 3, 19, 20],
        [14, 15, 16, 17, 18, 21, 22],
        [4, 5, 6, 7],
        [8, 9, 10, 11],
        [12, 13],
    ]
    torch.manual_seed(1)
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
    for numbers in steps:
        optimizer.zero_grad()
        x = torch.tensor(numbers).float()[:, None]
        torch.nn.functional.mse_loss(layer(x), x / 10).backward()
        optimizer.step()
    torch.testing.assert_close(
        list(weights(f"work/{LATEST}").values()), [*layer.state_dict().values()]
    )


def test_a_resume_keeps_the_workers_that_the_stream_had(cli):
    flags = "-nw 2 --callback StopAt --callback_step 3"
    assert cli.attempt(on("Sharded"), flags).status == 143
    assert "keeps the 2 workers" in cli("--resume --callback none -nw 0").out
    assert sorted(seen()) == ALL


def test_a_resume_with_another_batch_size_repeats_no_sample(cli):
    assert cli.attempt(on("Drawn"), "-nw 0 --callback StopAt --callback_step 3").status == 143
    cli("--resume --callback none -b 3")
    assert sorted(seen()) == ALL


def test_validation_does_not_repeat_the_random_numbers_of_training(cli):
    cli(on("Shuffled"), "-nw 0")
    assert seen() != seen(training=False)


def test_inspect_gives_no_length_for_a_stream_that_has_none(cli):
    cli(on("Plain"), "-nw 0")
    assert "6 steps on the stream Plain (size 23)" in cli("inspect work").out


@pytest.mark.parametrize(
    ("name", "limit", "samples", "whole"),
    [("Plain", -1, 23, 23), ("Plain", 2, 8, None), ("Sized", 2, 8, 23)],
)
def test_scores_on_a_part_of_a_stream_are_marked_as_partial(cli, name, limit, samples, whole):
    flags = f"--validation_dataset {name} --validation_n_batches {limit} -nw 0"
    screen = cli(RUN, "--evaluate", flags)
    scored = result()["sets"]["validation"]
    assert (scored["samples"], scored["whole"]) == (samples, whole)
    assert result()["partial"] == (f"{name} is partial" in screen.out) == (samples < 23)
