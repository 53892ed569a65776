"""Which component a name means when several plugins have it."""

from pathlib import Path

import pytest
import torch
import yaml

from runner.components import discovery
from runner.config.config import Layer
from runner.config.resolve import resolve
from sample_plugins import EVERYTHING, NET
from support import LATEST, QUICK, SYNTHETIC, result, same_weights, write_plugin

RUN = f"{SYNTHETIC} --crop_size 8 8 -b 2 -nw 0 --total_epochs 1"


def test_a_clash_names_both_sources_and_a_qualified_name_picks_one(cli):
    write_plugin(NET, "plugins/one.py")
    write_plugin(NET.replace("int = 1", "int = 3"), "plugins/two.py")
    line = cli.refusal("--model Net")
    assert "in plugins/one.py and in plugins/two.py; choose one.Net or two.Net" in line
    assert "110 parameters" in cli("--model two.Net", RUN).out
    assert "110 parameters" in cli("--resume work --total_epochs 2").out
    assert "one.Net" in cli("list model").out


@pytest.mark.parametrize(
    ("flag", "own", "name", "builtin"),
    [
        ("model", "Net", "TinyFlow", "runner_flow.TinyFlow"),
        ("loss", "Squares", "L1Loss", "runner_flow.L1Loss"),
        ("loss", "Squares", "MSELoss", "torch.nn.MSELoss"),
        ("optimizer", "Descent", "Adam", "torch.optim.Adam"),
        ("metrics", "Count", "EPE", "runner_flow.EPE"),
    ],
)
def test_a_user_plugin_wins_over_a_built_in_with_a_notice(cli, flag, own, name, builtin):
    write_plugin(EVERYTHING.replace(own, name))

    def module_of(chosen):
        config = resolve([Layer("test", {flag: chosen})])
        return (config.factories.get(flag) or next(iter(config.metrics.values()))).__module__

    assert module_of(name) == "mine" != module_of(builtin)
    flags = f"{SYNTHETIC} --model TinyFlow --crop_size 16 16 -b 2 -nw 0 --total_steps 1 --{flag}"
    notice = f"{name} is the one in plugins/mine.py; the built-in one is {builtin}"
    assert cli(flags, name).out.count(notice) == 1
    assert "the built-in one" not in cli(flags, builtin).out


@pytest.mark.parametrize("name", ["list", "flow"])
def test_a_user_command_wins_over_a_built_in_with_a_notice(cli, name):
    write_plugin(f"import runner\nrunner.register(lambda: 7, kind='command', name='{name}')")
    screen = cli.attempt(name)
    assert screen.status == 7 and f"The command {name} is the one" in screen.out


def test_a_checkpoint_keeps_its_task_after_a_plugin_has_taken_the_name(cli):
    cli(QUICK)
    write_plugin("import runner\nclass flow(runner.Task): ...")
    for epochs in (2, 3):
        assert cli(f"--resume work --total_epochs {epochs}").out.count(" was ") == 1
        assert result()["epoch"] == epochs and "EPE" in result()["metrics"]


def test_a_broken_plugin_does_not_block_defaults_of_the_same_name(cli):
    write_plugin("import not_here\nclass L1Loss: ...\ndef flow(): ...")
    assert "loss: L1Loss" in cli("--model TinyFlow --print_config").out
    assert "which is broken" in cli.refusal("--loss L1Loss --print_config")


def test_task_defaults_are_not_shadowed_by_user_plugins(cli):
    write_plugin(
        EVERYTHING.replace("Squares", "L1Loss")
        .replace("Count", "EPE")
        .replace("Descent", "Adam")
        .replace("Pairs", "SyntheticFlow")
    )
    cli("--model Net --crop_size 8 8 --total_steps 1 --validation_n_batches 1 -b 2 -nw 0")
    assert list(result()["metrics"]) == ["EPE", "zero_flow_EPE", "L1"]
    assert yaml.safe_load(Path("work/config.yaml").read_text())["optimizer"] == "torch.optim.Adam"
    cli("--resume work --total_steps 2 --validation_n_batches 1")


@pytest.mark.parametrize("has_sources", [True, False])
def test_a_run_resumes_exactly_after_a_clash_has_appeared(cli, has_sources):
    cli(QUICK, "--total_epochs 2 --save whole")
    cli(QUICK)
    if not has_sources:
        stored = torch.load(f"work/{LATEST}", weights_only=True)
        del stored["sources"]
        torch.save(stored, f"work/{LATEST}")
    write_plugin(EVERYTHING.replace("Net", "TinyFlow").replace("Descent", "Adam"))
    assert cli("--resume work --total_epochs 2").out.count(" was ") == 1
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")
    assert "model: runner_flow.TinyFlow" in cli("--config flow/quickstart --print_config").out


def test_a_torch_loss_never_replaces_a_broken_or_missing_plugin_loss(cli):
    text = EVERYTHING.replace("Squares", "MSELoss")
    path = write_plugin(text)
    cli(QUICK, "--loss MSELoss")
    for change, cause in [(f"{text}import not_here", "which is broken"), ("", "mine.MSELoss")]:
        discovery.discover(local=False)  # as a new process would start
        path.write_text(change)
        assert cause in cli.refusal("--resume work --total_epochs 2")
        assert (cli.attempt("--loss MSELoss --print_config").status == 2) == bool(change)


def test_a_function_in_a_broken_plugin_is_not_taken_for_a_stored_task(cli):
    cli(QUICK)
    write_plugin("import not_here\ndef flow(): ...")
    cli("--resume work --total_epochs 2")
    cli("--config work/config.yaml --print_config")


def test_a_user_s_task_gets_the_user_s_components_for_its_defaults():
    task = "import runner\nclass Own(runner.Task):\n    defaults = {'metrics': ['accuracy']}"
    write_plugin(task, "plugins/task.py")
    write_plugin(EVERYTHING.replace("Count", "accuracy"))
    assert resolve([Layer("test", {"task": "Own"})]).metrics["accuracy"].__module__ == "mine"


def test_check_obeys_no_local_plugins_in_a_config_file(cli):
    write_plugin("open('imported', 'w').close()")
    Path("a.yaml").write_text("no_local_plugins: true\nloss: L1Loss")
    cli("check --config a.yaml")
    assert not Path("imported").exists()
