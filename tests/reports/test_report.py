"""Each sample's scores and the worst cases, for tasks that have no report of their own."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import runner
from runner.builtin.generic import GenericTask
from runner.builtin.metrics import MAE
from runner.reports.sample_table import SampleTable
from support import logged, on_two_ranks, write_plugin

PLUGIN = """
    import runner, torch
    from torch import nn

    class Targets:
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return torch.zeros(1), torch.tensor([float([2, 0, 9, 4, 1, 7, 3][index])])

    class Zero(nn.Module):
        def forward(self, inputs):
            return inputs

    class Summed:
        higher_is_better, count = None, 0

        def update(self, prediction, target):
            self.count += len(target)

        def merge(self, other): ...

        def compute(self):
            count = torch.tensor(self.count)
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(count)
            runner.log("counted", count)
            return count

    class Spread:
        higher_is_better = False

        def __init__(self):
            self.values = []

        def update(self, prediction, target):
            self.values += target.flatten().tolist()

        def compute(self):
            return 1 / (max(self.values) - min(self.values))
"""
RUN = "--evaluate --task generic --model Zero --loss MSELoss --validation_dataset Targets -nw 0"


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(PLUGIN)


def rows(folder="work"):
    with Path(folder, "validation-report/samples.csv").open() as file:
        return list(csv.reader(file))


def test_samples_are_ranked_by_the_first_metric_that_one_sample_can_have(cli):
    out = cli(RUN, "--metrics Spread MAE MSE -b 3").out
    assert "The worst by MAE: sample 2 (9), sample 5 (7), sample 3 (4)" in out
    assert rows()[:2] == [["index", "sample", "MAE", "MSE"], ["2", "sample 2", "9.0", "81.0"]]
    assert [row[0] for row in rows()[1:]] == [*"2536041"]


def test_two_processes_give_the_same_table(cli):
    cli(RUN, "--metrics MAE -b 2")
    on_two_ranks(f"{RUN} --metrics MAE Summed -b 2 --save ranks")  # which must not wait per sample
    assert rows("ranks") == rows()


def test_scoring_single_samples_logs_nothing_and_can_be_turned_off(cli, register):
    calls = []

    class Noted(MAE):
        per_sample = False

        def compute(self):
            calls.append(self._count)
            return super().compute()

    register("metric", Noted)
    cli(RUN, "--metrics Summed Noted")
    assert logged()[0]["counted"] == 7 and calls == [7]


def test_without_a_metric_the_loss_ranks_single_samples(cli):
    assert "With --batch_size 1, the samples are ranked by their loss" in cli(RUN).out
    assert "The worst by MSELoss: sample 2 (81)" in cli(RUN, "-b 1").out


def test_the_task_s_previews_of_the_worst_are_drawn(cli, register):
    class Drawn(GenericTask):
        def preview_images(self, prediction, batch, row):
            return {"target": np.full((8, 8, 3), (int(batch.target[row]) + 0.5, 200.5, 0)) / 255}

    register("task", Drawn)
    cli(RUN, "--task Drawn --metrics MAE -b 2")
    line = np.asarray(Image.open("work/validation-report/worst.png"))[-60]
    assert list(dict.fromkeys(line[line[:, 1] == 200, 0].tolist())) == [9, 7, 4, 3, 2]


def test_a_model_with_a_sparse_buffer_is_evaluated(cli, register):
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.eye(1).to_sparse())

        def forward(self, inputs):
            return (self.edges @ inputs.T).T

    register("model", Graph)
    assert "The worst by MAE" in cli(RUN, "--model Graph --metrics MAE").out


def table_of(rows):
    scores = runner.SampleScores(rows, "a", higher_is_better=True)
    return SampleTable.from_scores(scores, {index: f"={index}" for index in rows}, "")


def test_nan_is_worst_and_a_sample_without_a_score_comes_last():
    table_of({0: {"a": None}, 1: {"a": 5}, 2: {"a": math.nan}, 3: {"a": (1, 9)}}).write(Path("r"))
    assert SampleTable.read(Path("r")).worst_first() == [2, 3, 1, 0]
    assert Path("r/samples.csv").read_text().split()[1:] == [
        "2,'=2,nan",
        "3,'=3,1.0",
        "1,'=1,5.0",
        "0,'=0,",
    ]


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(data=st.data(), value=JSON)
def test_a_damaged_table_is_read_or_refused(data, value):
    table_of({0: {"a": 1}, 1: {"a": 2}}).write(Path("r"))
    stored = json.loads(Path("r/samples.json").read_text())
    stored[data.draw(st.sampled_from(sorted(stored)))] = value
    Path("r/samples.json").write_text(json.dumps(stored))
    try:
        table = SampleTable.read(Path("r"))
    except runner.UserError as error:
        assert "samples.json" in str(error)
    else:
        assert len(table.worst_first()) == len(table.names) == 2
