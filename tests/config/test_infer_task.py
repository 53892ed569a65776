"""Inferring the task from the components that a command names."""

import pytest

from runner.config.config import Layer
from runner.config.resolve import resolve
from sample_plugins import NET
from support import write_plugin

TASKS = f"""{NET}
import runner
from runner_flow.task import FlowTask

class Wider(FlowTask): ...
class Other(runner.Task): ...
class Plain(Net): ...
class Narrow(Net):
    task = "Wider"

runner.register(Net, task="Other")
"""


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ("", "flow"),
        ("--loss MSELoss", "flow"),
        ("--model Net", "Other"),
        ("--model Plain", "Other"),
        ("--model Narrow --loss MultiScale", "Wider"),
        ("--model Net --task flow", "flow"),
    ],
)
def test_the_task_is_inferred_from_the_named_components(cli, flags, task):
    write_plugin(TASKS)
    assert cli("--print_config", flags).out.split()[:2] == ["task:", task]


def test_components_of_two_tasks_need_the_task_flag(cli):
    write_plugin(TASKS)
    line = cli.refusal("--model Net --loss MultiScale")
    assert "--model Net for Other and --loss MultiScale for flow; choose one with --task" in line


@pytest.mark.parametrize(("task", "module"), [("Wider", "runner_flow"), ("Other", "torch")])
def test_a_loss_of_the_task_wins_over_the_torch_loss_of_the_same_name(task, module):
    write_plugin(TASKS)
    config = resolve([Layer("test", {"task": task, "loss": "L1Loss"})])
    assert config.factories["loss"].__module__.startswith(module)
