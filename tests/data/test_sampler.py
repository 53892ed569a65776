"""Splitting a dataset among processes."""

import pytest

from runner.config.options import Options
from runner.data.sampler import BatchSampler
from runner.runtime.devices import Devices
from runner.runtime.distributed import World


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize(("limit", "expected"), [(-1, 7), (1, None)])
def test_shards_hold_each_sample_once(ranks, limit, expected):
    options = Options(batch_size=2, validation_n_batches=limit)
    shards = [
        BatchSampler.of(7, "validation", options, Devices(world=World(r, ranks)))
        for r in range(ranks)
    ]
    indices = [index for shard in shards for step in shard.epoch(1, 0, 0) for index, _ in step]
    assert sorted(indices) == list(range(expected or min(7, 2 * ranks)))
