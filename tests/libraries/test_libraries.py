"""Records of pydantic, attrs and transformers, Hugging Face datasets, and torchmetrics."""

import json
from pathlib import Path

import attrs
import datasets
import pydantic
import pytest
import torch
import torchmetrics
from torch import nn

import runner
from support import result, same_weights, write_plugin

ROWS = [{"x": [number / 20, 1.0], "label": number % 2} for number in range(21)]
RUN = "--task generic --model Seeing --loss CrossEntropyLoss -b 4 --total_epochs 2"
STREAM = "datasets.load_dataset --{0}_path json --{0}_split train --{0}_streaming"


class Inner(pydantic.BaseModel):
    hidden: int = pydantic.Field(4, gt=0, description="The hidden units.")
    sizes: list[int] = pydantic.Field(default_factory=lambda: [1, 2])


@attrs.define
class Outer:
    inner: Inner = attrs.Factory(Inner)
    _depth: int = 1


class Configured(nn.Linear):
    def __init__(self, config: Outer):
        super().__init__(2, 2)
        self.config = config


@pytest.fixture
def rows():
    runner.register(lambda: ROWS, kind="dataset", name="Rows")
    return "--task generic --training_dataset Rows --loss CrossEntropyLoss --total_steps 1 -nw 0"


def test_pydantic_and_attrs_classes_have_flags(cli, rows):
    runner.register(Configured)
    flags = f"{rows} --model Configured"
    assert "The hidden units. (default: 4)" in " ".join(cli(flags, "--help").out.split())
    cli(flags, "--model_config_inner_hidden 7 --model_config_depth 3")
    assert runner.load_model("work").config == Outer(Inner(hidden=7), depth=3)
    assert "greater than 0" in cli.refusal(flags, "--model_config_inner_hidden 0")


def test_a_transformers_model_is_built_from_its_config_s_fields(cli):
    texts = [{"input_ids": torch.arange(5) + n, "labels": torch.arange(5) + n} for n in range(4)]
    runner.register(lambda: texts, kind="dataset", name="Texts")
    model = "--model transformers.GPT2LMHeadModel"
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16}
    flags = " ".join(f"--model_config_{name} {size}" for name, size in sizes.items())
    cli("--task generic --training_dataset Texts --total_epochs 1 -nw 0", model, flags)
    config = runner.load_model("work", model="transformers.GPT2LMHeadModel").config
    assert {name: getattr(config, name) for name in sizes} == sizes


@pytest.fixture
def files():
    write_plugin("""
        from torch import nn

        class Seeing(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)

            def forward(self, x):
                with open("seen", "a") as file:
                    file.write("".join(f"{round(20 * n)} " for n in x[:, 0].tolist()))
                return super().forward(x)
    """)
    for name, part in (("a", ROWS[:13]), ("b", ROWS[13:18]), ("c", ROWS[18:])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return ["a.jsonl", "b.jsonl", "c.jsonl"]


def seen():
    numbers = [int(word) for word in Path("seen").read_text().split()]
    Path("seen").unlink()
    return numbers


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streaming_hugging_face_dataset_resumes_by_its_state(cli, files, signal_at, workers):
    flags = f"{RUN} -nw {workers} --training_dataset {STREAM.format('training_dataset')}"
    flags += f" --training_dataset_data_files {' '.join(files)} --training_dataset_cache_dir cache"
    cli(flags, "--save whole")
    unbroken = seen()
    assert sorted(unbroken[:21]) == sorted(unbroken[21:]) == list(range(21))
    assert cli.attempt(flags, signal_at(step=3)).status == 143
    assert "Skipping" not in cli(flags, "--resume --callback none").out
    assert seen() == unbroken
    assert same_weights("whole/Seeing_checkpoint.pth.tar", "work/Seeing_checkpoint.pth.tar")


@pytest.mark.parametrize(("step", "workers"), [(1, 0), (2, 2), (4, 2)])
def test_a_stream_with_a_shuffle_buffer_resumes_exactly(cli, files, signal_at, step, workers):
    stream = datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir="cache"
    )
    runner.register(lambda: stream.shuffle(seed=0, buffer_size=8), kind="dataset", name="Mixed")
    flags = f"{RUN} -nw {workers} --training_dataset Mixed"
    cli(flags, "--save whole")
    unbroken = seen()
    assert cli.attempt(flags, signal_at(step)).status == 143
    cli("--resume --callback none")
    assert seen() == unbroken and unbroken[:21] != unbroken[21:]


def test_a_hugging_face_dataset_needs_a_split(cli, files):
    flags = f"{RUN} --training_dataset datasets.load_dataset --training_dataset_path json -nw 0"
    flags += " --training_dataset_data_files a.jsonl --training_dataset_cache_dir cache"
    screen = cli.attempt(flags)
    assert screen.status == 2 and "several datasets (train); choose a split" in screen.err
    cli(flags, "--training_dataset_split train")
    assert len(seen()) == 24


def test_a_collection_of_torchmetrics_gives_all_its_scores(files):
    classes = {"task": "multiclass", "num_classes": 2}
    metrics = torchmetrics.MetricCollection(
        [torchmetrics.AUROC(**classes), torchmetrics.Accuracy(**classes)]
    )
    model = nn.Sequential(nn.Linear(2, 2), nn.Softmax(1))
    runner.run(model=model, metrics=[metrics], validation_dataset=ROWS, evaluate=True)
    expected = metrics(model(torch.tensor([row["x"] for row in ROWS])), torch.arange(21) % 2)
    assert result()["metrics"] == pytest.approx({name: float(v) for name, v in expected.items()})
