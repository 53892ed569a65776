"""Config files and recipes."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from runner import UserError
from runner.callbacks.records import format_config
from runner.cli.arguments import split_command
from runner.components.discovery import recipes
from runner.config.config import COMMAND_LINE, Layer
from runner.config.files import read_config, with_config_files
from runner.config.resolve import resolve
from support import LATEST, QUICK, SMALL, logged, make_sintel, result, same_weights

YAML = """\
# Comments are fine.
batch-size: 010
name: no
save_flow: yes
crop_size: [64, 96]
gradient_clip: ~
model: FlowNet2S
optimizer:
  class: SGD
  lr: 1e-4
"""
AS_DATA = {
    "batch_size": 10,
    "name": "no",
    "save_flow": True,
    "crop_size": [64, 96],
    "model": "FlowNet2S",
}
EQUIVALENT_FILES = {
    "a.yaml": YAML,
    "b.yml": YAML.replace("class:", "name:").replace("[64, 96]", "64 96"),
    "pasted.yaml": YAML.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").replace(", ", ",\xa0"),
    "c.json": json.dumps(AS_DATA | {"optimizer": "SGD", "optimizer_lr": 1e-4}),
    "d.toml": "".join(f"{key} = {json.dumps(value)}\n" for key, value in AS_DATA.items())
    + '[optimizer]\nclass = "SGD"\nlr = 1e-4\n',
    "e.py": "".join(f"{key} = {value!r}\n" for key, value in AS_DATA.items())
    + 'from math import pi\n_base = 1e-4\noptimizer = {"class": "SGD", "lr": _base}\n',
}


def config_of(line):
    return resolve(with_config_files([Layer(COMMAND_LINE, split_command(line.split())[1])]))


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \t\r\n")]
)
def test_every_file_format_and_encoding_gives_the_same_config(name, encoding, ending):
    Path(name).write_bytes(EQUIVALENT_FILES[name].replace("\n", ending).encode(encoding))
    config = config_of(f"--config {name}")
    expected = AS_DATA | {"crop_size": (64, 96), "optimizer": "SGD", "optimizer_lr": 1e-4}
    changed = {flag: setting.value for flag, setting in config.settings.items() if setting.changed}
    assert changed == expected | {"config": (name,)}


def test_later_layers_win_and_print_config_shows_each_source(cli):
    Path("configs").mkdir()
    Path("configs/base.yaml").write_text(
        "extends: flow/quickstart\nseed: 2\nname: base\nbatch_size: 2"
    )
    Path("configs/a.toml").write_text(
        'extends = "base.yaml"\nname = "a"\nbatch_size = 3\nrgb_max = 1'
    )
    Path("b.json").write_text('{"batch_size": 5, "rgb_max": 2}')
    out = cli("--config configs/a.toml --config b.json --rgb_max 3 --print_config").out
    assert {
        "model: TinyFlow # flow/quickstart",
        "seed: 2 # configs/base.yaml",
        "name: a # configs/a.toml",
        "batch_size: 5 # b.json",
        "rgb_max: 3.0 # command line",
        "fp16: False # default",
        "save: work/a_b # the configs' names",
    } <= {" ".join(line.split()) for line in out.splitlines()}
    assert not Path("work").exists()


def test_yaml_anchors_merge():
    Path("a.yaml").write_text(
        "training_dataset: &data {class: SyntheticFlow, layers: 2, seed: 1}\n"
        "validation_dataset:\n  <<: *data\n  seed: 3\n"
    )
    config = config_of("--config a.yaml")
    assert (config["validation_dataset_layers"], config["validation_dataset_seed"]) == (2, 3)


ALIAS_BOMB = "".join(f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9 if n else 1}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "batchsize: 4", "a.yaml: batchsize: no such flag; did you mean --batch_size?"),
        ("a.yaml", "optimizer:\n  beta: 1", "a.yaml: optimizer_beta: no such flag; did you mean"),
        ("a.yaml", "seed: 1\nseed: 2", "a.yaml: seed is given twice"),
        ("a.yaml", "optimizer_lr: 1\noptimizer: {lr: 2}", "optimizer_lr is given twice"),
        ("a.yaml", "optimizer_lr: 0,5", "a.yaml: optimizer_lr: expected a number; got 0,5"),
        ("a.yaml", "batch_size:", "got nothing"),
        ("a.yaml", "seed: {a: 1}", "a.yaml: seed: expected"),
        ("a.yaml", "optimizer:\n\tlr: 1", "a.yaml: line 2: YAML takes spaces, not tabs"),
        ("a.yaml", "# nothing", "a.yaml: it holds no settings"),
        ("a.yaml", "seed = 1", "expected settings like"),
        ("a.yaml", "extends: a.yaml", "in a circle"),
        ("a.yaml", "extends: gone.yaml", "a.yaml: extends gone.yaml: there is no such file"),
        ("a.yaml", "extend: b.yaml", "a key `extends`"),
        ("a.yaml", "format: 2", "newer than this runner's"),
        ("a.yaml", "name: caf\xe9", "line 1 is not UTF-8"),
        ("a.yaml", "seed: &a [*a]", "contains itself"),
        ("a.yaml", ALIAS_BOMB, "over the limit of 100,000 values"),
        ("a.yaml", "#" * 2**20 + "\n", "over the limit of 1 MiB"),
        ("a.yaml", "seed: !!python/object/apply:os.mkdir [ran]", "a.yaml: seed: expected"),
        ("a.yaml", "amp: bf16\nfp16: on", "--fp16 False overrides the one from a.yaml"),
        ("a.json", '{"seed": 1,}', "not valid JSON"),
        ("a.toml", "seed: 1", "not valid TOML"),
        ("a.py", "seed = 1\nname = 1 / 0", "a.py: line 2: ZeroDivisionError"),
        ("a.txt", "seed: 1", "a config's name ends in"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_refused_with_its_cause(cli, name, text, cause):
    Path(name).write_text(text, encoding="latin-1")
    assert cause in cli.refusal("--config", name)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "a.toml"])
@given(
    pieces=st.lists(st.sampled_from([*' \n\t:-,=[]{}"&*!?|<1\0', "seed", "model", "stages", "<<"]))
)
def test_any_text_is_parsed_or_refused_with_the_file_name(name, pieces):
    Path(name).write_text("".join(pieces))
    try:
        config = config_of(f"--config {name}")
    except UserError as error:
        assert name in str(error)
    else:
        assert isinstance(config["seed"], int)


@given(st.text(), st.lists(st.text()), st.floats(allow_nan=False), st.booleans())
@example("\x85", ["a\u2028b"], 0.0, False)
def test_a_written_config_yaml_round_trips(text, texts, number, switch):
    stored = {"name": text, "freeze": texts, "rgb_max": number, "fp16": switch, "init": None}
    Path("config.yaml").write_text(format_config(stored), encoding="utf-8")
    values = read_config(Path("config.yaml"), "config.yaml")
    assert values | {"rgb_max": float(values["rgb_max"])} == stored | {"fp16": str(switch).lower()}


def test_a_recipe_is_found_by_name_and_sets_the_save_folder(cli):
    assert "flow/quickstart" in recipes()
    cli("--config flow/quickstart --total_steps 2 --validation_n_batches 1 -nw 0")
    assert result("work/quickstart")["step"] == 2
    assert "has finished" in cli("--config flow/quickstart --resume").out
    assert "did you mean flow/quickstart?" in cli.refusal("--config quickstart")


@pytest.mark.parametrize(
    "more", ["", "--fp16 --accumulate 2 --scheduler OneCycleLR --scheduler_max_lr 1e-3"]
)
def test_config_yaml_reproduces_a_run_from_another_directory(cli, monkeypatch, more):
    cli(QUICK, "--save first")
    cli(SMALL, more, "--total_epochs 2 --weights first --training_dataset_root", make_sintel())
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("--config ../work/config.yaml --save other")
    assert same_weights(f"../work/{LATEST}", f"other/{LATEST}")
    assert [row["EPE"] for row in logged("other")] == [row["EPE"] for row in logged("../work")]
    assert yaml.safe_load(Path("other/config.yaml").read_text()) == yaml.safe_load(
        Path("../work/config.yaml").read_text()
    )


def test_changing_a_class_warns_about_the_dropped_settings(cli):
    Path("a.yaml").write_text("optimizer: SGD\noptimizer_lr: 0.5\noptimizer_momentum: 0.9\n")
    assert not cli(QUICK, "--config a.yaml").err
    warning = cli(QUICK, "--config a.yaml --optimizer Adam").err
    assert "a.yaml" in warning and "optimizer_lr" in warning and "optimizer_momentum" in warning


def test_keys_may_group_flags_that_start_alike(capsys):
    Path("run.yaml").write_text("validation: {frequency: 2}\ntarget: {key: t}\nname: ${run.name}")
    config = config_of("--task generic --config run.yaml")
    assert (config["validation_frequency"], config["target_key"]) == (2, "t")
    assert "${run.name} stays text" in capsys.readouterr().err
