"""Finding and importing plugins."""

import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from runner.components import discovery
from sample_plugins import EVERYTHING, NET
from support import QUICK, SYNTHETIC, logged, on_two_ranks, result, same_weights, write_plugin

ROOT = Path(__file__).resolve().parents[2]
RUN = f"{SYNTHETIC} --crop_size 8 8 -b 2 -nw 0 --total_epochs 1"
PLUGIN_COMPONENTS = (
    "--model Net --loss Squares --training_dataset Pairs --validation_dataset Pairs --callback "
    "Note --optimizer Descent --optimizer_lr 0.1 --scheduler Halving --metrics Count EPE "
    "--crop_size 8 8 --total_epochs 2"
)


def install(monkeypatch, name, value):
    entries = [*discovery.installed_plugins(), EntryPoint(name, value, "runner.plugins")]
    monkeypatch.setattr(discovery, "installed_plugins", lambda: entries)
    monkeypatch.syspath_prepend("site")


def assert_plugin_components_were_used():
    assert result()["metrics"]["Count"] == 4 and Path("epoch2").exists()
    assert [(row["lr"], "Squares" in row) for row in logged(phase="training")[::2]] == [
        (0.1, True),
        (0.05, True),
    ]


@pytest.mark.parametrize(
    ("path", "flags", "reported"),
    [
        ("plugins/mine.py", "", "plugins/mine.py"),
        ("plugins/mine/__init__.py", "", "plugins/mine"),
        ("plugins/json.py", "", "plugins/json.py"),
        ("plugins/my-model.py", "", "plugins/my-model.py"),
        ("plugins/mine.py", "--plugin plugins/mine.py --plugin mine", "plugins/mine.py"),
        ("other/mine.py", "--plugin other/mine.py", "other/mine.py"),
        ("other/mine/__init__.py", "--plugin other/mine/", "other/mine"),
        ("mine.py", "--plugin mine", "mine.py"),
        ("site/mine.py", "", None),
    ],
)
def test_every_kind_is_recognised_from_every_source(cli, monkeypatch, path, flags, reported):
    write_plugin(EVERYTHING, path)
    if reported is None:
        install(monkeypatch, "any", "mine")
    screen = cli(PLUGIN_COMPONENTS, flags, "-b 2 -nw 0")
    assert_plugin_components_were_used()
    lines = [line for line in screen.out.splitlines() if "Imported" in line]
    expected = [f"Imported plugins: {reported}"] if reported else []
    assert lines == expected and not screen.err


@pytest.mark.slow
def test_plugins_work_under_torchrun():
    write_plugin(EVERYTHING)
    assert on_two_ranks(f"{PLUGIN_COMPONENTS} -b 1 -nw 0").count("Imported plugins") == 1
    assert_plugin_components_were_used()


def test_plugins_work_in_spawned_workers(cli):
    write_plugin(EVERYTHING, "plugins/json.py")  # `import json` would find the standard one
    write_plugin(EVERYTHING.replace("Pairs", "Named") + "__all__ = ['Named']", "other/named.py")
    flags = f"{PLUGIN_COMPONENTS} --plugin other/named.py --validation_dataset Named -b 2"
    script = "import multiprocessing as m, runner.cli as c; m.set_start_method('spawn'); "
    command = [sys.executable, "-c", f"{script}exit(c.main())", *flags.split(), "-nw", "1"]
    subprocess.run(command, check=True, capture_output=True)
    cli(flags, "-nw 0 --save alone")
    assert same_weights("work/Net_checkpoint.pth.tar", "alone/Net_checkpoint.pth.tar")


@pytest.mark.parametrize("init", ["", "from .nets import Net", "from pack.nets import *"])
def test_a_package_provides_its_imports_or_else_the_classes_of_its_modules(cli, init):
    write_plugin(init, "plugins/pack/__init__.py")
    write_plugin(NET, "plugins/pack/nets.py")
    write_plugin("model: Net\nmodel_kernel: 3", "plugins/pack/recipes/wide.yaml")
    assert "110 parameters" in cli("--config pack/wide", RUN).out


@pytest.mark.parametrize("line", ["from base import Net", "from plugins.base import Net"])
def test_a_class_imported_from_another_plugin_is_listed_once(cli, line):
    write_plugin(f"{NET}\nimport runner\nrunner.register(Net, name='other')", "plugins/base.py")
    write_plugin(f"{line}\nclass Wide(Net): ...", "plugins/a.py")
    listed = [row.split()[0] for row in cli("list models").out.splitlines() if "plugins/" in row]
    assert sorted(listed) == ["Wide", "other"]


def test_stray_files_in_the_plugins_folder_are_not_imported(cli):
    for name in ("._mine.py", "_helper.py", "mine.py.bak", "notes.txt", "data/script.py"):
        write_plugin("raise SystemExit", f"plugins/{name}")
    screen = cli(QUICK)
    assert "Imported" not in screen.out and not screen.err


def test_built_in_plugins_are_not_imported_again_from_a_checkout(cli):
    Path("plugins").symlink_to(ROOT / "plugins")
    screen = cli(QUICK)
    assert "Imported" not in screen.out and not screen.err


def test_local_discovery_can_be_turned_off(cli):
    write_plugin(f"{NET}\nopen('imported', 'w').close()")
    line = cli.refusal("--model Net --no_local_plugins")
    assert "was not loaded: add --plugin plugins/mine.py" in line
    cli(QUICK, "--no_local_plugins")
    cli("inspect work")
    for line in ("--no_local_plugins ", "--task generic --no_local_plugins --m", "inspect "):
        cli("completion --line", Path(f"runner {line}"))
    write_plugin("import runner\nrunner.register(runner.load_model, kind='command')", "own.py")
    cli("load_model work --plugin own.py --no_local_plugins")
    assert not Path("imported").exists()


def test_local_plugins_are_reloaded_when_the_working_directory_changes(cli, monkeypatch, tmp_path):
    for folder, kernel in (("first", 3), ("second", 5)):
        write_plugin(NET.replace("int = 1", f"int = {kernel}"), tmp_path / folder / "plugins/a.py")
        monkeypatch.chdir(tmp_path / folder)
        assert f"model_kernel: {kernel}" in cli("--model Net --print_config").out


@pytest.mark.parametrize(
    ("bad_line", "cause"),
    [
        ("import not_here", "ModuleNotFoundError: No module named 'not_here' (mine.py, line 15)"),
        ("def (", "SyntaxError: invalid syntax (mine.py, line 15)"),
        ("import sys; sys.exit(3)", "SystemExit: 3 (mine.py, line 15)"),
        ("import runner; runner.register(Net); nn.Linear()", "'out_features' (mine.py, line 15)"),
    ],
)
@pytest.mark.parametrize("source", ["local", "named", "installed"])
def test_a_broken_plugin_is_an_error_only_when_chosen(cli, monkeypatch, bad_line, cause, source):
    path = write_plugin(
        f"{NET}\n{bad_line}", "plugins/mine.py" if source == "local" else "site/mine.py"
    )
    flags = "--print_config"
    if source == "named":
        flags += f" --plugin {path}"
    if source == "installed":
        install(monkeypatch, "any", "mine")
    (warning,) = cli(flags).err.splitlines()
    assert warning.startswith("warning: the plugin") and warning.endswith(cause)
    for name in ("Net", "mine.Net"):
        assert cli.refusal(flags, "--model", name).endswith(cause)
    assert "did you mean TinyFlow?" in cli.refusal(flags, "--model TinyFlo")


def test_a_plugin_with_a_bom_and_crlf_loads_and_utf16_is_reported(cli):
    write_plugin("").write_bytes(NET.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("plugins/wide.py").write_text(NET.replace("Net", "Wide"), "utf-16")
    assert "model_kernel: 1" in cli("--model Net --print_config").out
    assert "save that as UTF-8" in cli.refusal("--model Wide")


def test_a_named_plugin_and_its_helpers_win_over_local_files_of_the_same_name(cli):
    for folder, kernel in (("plugins", 5), ("src", 3)):
        write_plugin(f"SIDE = {kernel}", f"{folder}/helpers.py")
        write_plugin(
            "import helpers" + NET.replace("int = 1", "int = helpers.SIDE"), f"{folder}/a.py"
        )
    screen = cli("--plugin src/a.py --model Net --print_config")
    assert "model_kernel: 3" in screen.out and "plugins/a.py is left out" in screen.err


def test_entry_points_may_name_single_classes(cli, monkeypatch):
    write_plugin(EVERYTHING, "site/mine.py")
    install(monkeypatch, "a", "mine:Net")
    install(monkeypatch, "b", "mine:Pairs")
    assert [row.split()[0] for row in cli("list").out.splitlines() if "mine" in row.split()] == [
        "Net",
        "Pairs",
    ]


@pytest.mark.parametrize(
    ("text", "flags", "advice"),
    [
        (NET, "--loss Net", "is taken for a model; if that is wrong, call runner.register(Net, k"),
        ("def small(): ...", "--model small", "call runner.register(small, kind='model')"),
        ("", "--model Zzz", "put your own in ./plugins or name its file with --plugin"),
    ],
)
def test_an_unknown_name_says_what_to_do(cli, text, flags, advice):
    write_plugin(text)
    assert advice in cli.refusal(flags)


def test_a_checkpoint_in_another_folder_needs_only_its_plugin(cli, monkeypatch, tmp_path):
    write_plugin(NET)
    cli("--model Net --model_kernel 3", RUN)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    flags = "--inference --inference_n_batches 1 -nw 0 --weights ../work"
    assert "--plugin" in cli.refusal(flags)
    assert "110 parameters" in cli(flags, "--plugin ../plugins/mine.py").out
