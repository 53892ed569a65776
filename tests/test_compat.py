"""Old spellings of public names and of parameters."""

import dataclasses

import pytest
import torch

import runner
from runner.compat import OLD_NAMES
from support import result, write_plugin

PLUGIN = """
import torch
import runner
from runner.builtin.generic import GenericTask

class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

{dataset_decorator}
class Rows:
    def __init__(self, {length}: int = 4):
        self.rows = {length}
    def __len__(self):
        return self.rows
    def __getitem__(self, index):
        return torch.ones(1), torch.zeros(1)

{task_decorator}
class Scaled(GenericTask):
    weight_options = metric_options = ("{scale}",)
    def __init__(self, {scale}: float = 1.0):
        super().__init__()
        self.{scale} = {scale}

class Child(Scaled):
    def __init__(self, gain: float = 1.0):
        super().__init__(gain=gain)

class Gain:
    def __init__(self, gain):
        self.gain = gain
    def update(self, prediction, target): ...
    def compute(self):
        return self.gain
"""
BEFORE = PLUGIN.format(length="count", scale="gain", dataset_decorator="", task_decorator="")
AFTER = PLUGIN.format(
    length="length",
    scale="scale",
    dataset_decorator="@runner.renamed(count='length')",
    task_decorator="@runner.renamed(gain='scale')",
)
RUN = "--model Line --loss MSELoss --metrics Gain -nw 0 -b 2 --total_epochs 1"
DATA = "--training_dataset Rows --validation_dataset Rows"


def test_old_public_names_are_the_new_objects_and_dir_lists_only_the_new():
    for old, new in OLD_NAMES.items():
        assert getattr(runner, old) is getattr(runner, new)
        assert new in dir(runner) and old not in dir(runner) and old in runner.__all__


def test_a_renamed_parameter_works_as_a_keyword_and_as_an_attribute():
    @runner.renamed(size="width")
    class Box:
        def __init__(self, width=1):
            self.width = width

    box = Box(size=3)
    assert (box.width, box.size, Box(width=2).size) == (3, 3, 2)
    box.size = 5
    assert box.width == 5


@pytest.mark.parametrize("task", ["Scaled", "Child"])
@pytest.mark.parametrize("flag", ["gain", "scale"])
def test_both_spellings_of_a_flag_work_also_for_a_subclass_with_the_old_one(cli, task, flag):
    write_plugin(AFTER)
    cli(RUN, DATA, f"--task {task} --{flag} 3 --validation_dataset_count 6")
    assert (result()["metrics"]["Gain"], result()["samples"]) == (3, 6)
    cli("--evaluate --weights work --save again --loss MSELoss --metrics Gain -nw 0", DATA)
    assert result("again")["metrics"]["Gain"] == 3


def test_a_checkpoint_with_the_old_names_resumes_and_loads(cli):
    write_plugin(BEFORE)
    cli(RUN, DATA, "--task Scaled --gain 3 --training_dataset_count 6")
    cli("list --no_local_plugins")  # which forgets the plugin, as a new process would
    write_plugin(AFTER)
    settings = runner.load_predictor(weights="work").settings
    assert settings["gain"] == settings["scale"] == 3
    said = cli("--resume work --total_epochs 2 --scale 4").out
    assert "--scale was 3.0 and is now 4.0" in said and "_length was" not in said
    stored = torch.load("work/Line_checkpoint.pth.tar", weights_only=True)
    assert stored["config"]["training_dataset_length"] == 6 and result()["step"] == 6
    assert [entry["steps"] for entry in stored["history"]] == [6]


def test_replacing_a_field_by_its_old_name_takes_the_new_value():
    record = runner.Record("validation", 1, 1, 1, {}, {}, 1.0, pictures={"a": 1})
    assert dataclasses.replace(record, pictures={"b": 2}).images == {"b": 2}
