"""Flags for parameters that take objects: records, modules, classes, dicts and lists."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import runner
from runner.cli.arguments import split_command
from runner.cli.completion_words import complete
from runner.config.config import COMMAND_LINE, Layer
from runner.config.files import with_config_files
from runner.config.instantiate import build
from runner.config.resolve import resolve
from runner.errors import UserError
from support import same_weights, write_plugin

PLUGIN = '''
    from __future__ import annotations

    from collections.abc import Callable, Sequence
    from dataclasses import dataclass, field
    from functools import partial
    from typing import NamedTuple, NotRequired, Protocol, TypedDict

    import torch
    from torch import nn

    @dataclass(frozen=True)
    class Head:
        """Settings.

        Args:
            hidden: The units in the head.
        """
        hidden: int = 4
        dropout: float = 0.0

        def __post_init__(self):
            if self.hidden < 1:
                raise ValueError("hidden must be positive")

    @dataclass
    class Settings:
        head: Head = field(default_factory=Head)
        depth: int = 1
        out: int | None = None
        next: Settings | None = None

        def __post_init__(self):
            self.out = self.out or 2 * self.depth

    class Extra(TypedDict):
        size: int
        note: NotRequired[str]

    class Point(NamedTuple):
        x: int = 1
        y: int = 2

    class Encoder(nn.Module):
        """A base class."""

    class Patch(Encoder):
        def __init__(self, width: int = 8, act: type[nn.Module] = nn.ReLU):
            super().__init__()
            self.width, self.layers = width, nn.Sequential(nn.Linear(2, width), act())

        def forward(self, x):
            return self.layers(x)

    class Twice(Encoder):
        def __init__(self, inner: Encoder):
            super().__init__()
            self.inner, self.width = inner, inner.width

        def forward(self, x):
            return 2 * self.inner(x)

    class Scaler(Protocol):
        def scale(self, x): ...

    class Halve:
        def scale(self, x):
            return x / 2

    class Shift:
        def __init__(self, by: float = 1.0):
            self.by = by

        def __call__(self, x):
            return x + self.by

    def times(x, factor: float = 2.0):
        return x * factor

    @dataclass
    class Weighted:
        loss: nn.Module
        weight: float = 1.0

    class Net(nn.Module):
        def __init__(
            self,
            encoder: Encoder | None = None,
            encoder_depth: int = 1,
            config: Settings = Settings(),
            preset: Head = Head(hidden=9, dropout=0.5),
            extra: Extra | None = None,
            point: Point = Point(),
            scaler: Scaler | None = None,
            act=nn.ReLU,
            norm: Callable[..., nn.Module] = partial(nn.LayerNorm, eps=1e-6),
            pool: nn.Module = nn.LeakyReLU(0.2),
            transform: Callable | None = None,
            transforms: Sequence[Callable[[Point], Point]] = (),
            losses: list[Weighted] | None = None,
            pairs: list[tuple[nn.Module, float]] | None = None,
            gains: dict[str, float] | None = None,
            mean: torch.Tensor | None = None,
            anything=None,
        ):
            super().__init__()
            self.got = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
            self.encoder = encoder or Patch()
            width, hidden = self.encoder.width, config.head.hidden
            self.head = nn.Sequential(nn.Linear(width, hidden), act(), nn.Linear(hidden, 1))

        def forward(self, x):
            return self.head(self.encoder(x))

    class Points(torch.utils.data.Dataset):
        def __init__(self, transforms: list[Callable] | None = None):
            self.transforms = transforms or []

        def __len__(self):
            return 8

        def __getitem__(self, index):
            x = torch.tensor([index / 8, 1.0])
            for transform in self.transforms:
                x = transform(x)
            return x, x.sum()
'''
DATA = "--task generic --training_dataset Points --validation_dataset Points --loss MSELoss -nw 0"
RUN = f"{DATA} --model Net -b 2 --total_epochs 2"
LATEST = "Net_checkpoint.pth.tar"


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(PLUGIN)


def config_of(flags):
    _, values = split_command(shlex.split(f"--task generic --model Net {flags}"))
    return resolve(with_config_files([Layer(COMMAND_LINE, values)]))


def got(flags):
    """Return the arguments that Net gets, and check that a stored config gives the same."""
    config = config_of(flags)
    stored = yaml.safe_load(yaml.safe_dump(config.stored(()), sort_keys=False))
    again = resolve([Layer("file", stored)])
    assert again.stored(()) == stored
    first, second = build(config, "model").got, build(again, "model").got
    plain = [name for name in first if " at 0x" not in repr(first[name])]
    assert [repr(first[name]) for name in plain] == [repr(second[name]) for name in plain]
    return second


def from_file(text, flags=""):
    Path("run.yaml").write_text(f"model:\n  class: Net\n  {text}")
    return got(f"--config run.yaml {flags}")


def test_without_flags_every_parameter_keeps_its_very_default():
    arguments = got("")
    defaults = sys.modules["mine"].Net.__init__.__defaults__
    assert all(a is b for a, b in zip(arguments.values(), defaults, strict=True))


def test_a_record_has_flags_at_any_depth():
    config = got("--model_config_head_hidden 5 --model_config_depth 3")["config"]
    assert (config.head.hidden, config.head.dropout, config.depth) == (5, 0, 3)
    assert config.out == 6 and config.next is None
    assert got("--model_config_next_next_depth 2")["config"].next.next.depth == 2


def test_the_other_fields_of_a_default_record_are_kept():
    preset = got("--model_preset_hidden 3")["preset"]
    assert (preset.hidden, preset.dropout) == (3, 0.5)


def test_typed_dicts_and_named_tuples_are_records():
    arguments = got("--model_extra_size 3 --model_point_y 5")
    assert arguments["extra"] == {"size": 3} and arguments["point"] == (1, 5)


def test_a_class_is_chosen_and_configured_at_any_depth():
    flags = "--model_encoder Twice --model_encoder_inner Patch --model_encoder_inner_width 24"
    arguments = got(f"{flags} --model_encoder_inner_act GELU --model_encoder_depth 7")
    inner = arguments["encoder"].inner
    assert inner.width == 24 and isinstance(inner.layers[1], nn.GELU)
    assert arguments["encoder_depth"] == 7


def test_a_protocol_takes_the_classes_with_its_methods():
    assert got("--model_scaler Halve")["scaler"].scale(4) == 2
    with pytest.raises(UserError, match="no fitting class named 'Patch'; choose from Halve, or"):
        config_of("--model_scaler Patch")


def test_a_class_parameter_gets_the_class_or_a_partial():
    assert got("--model_act GELU")["act"] is nn.GELU
    assert got("--model_act torch.nn.SiLU")["act"] is nn.SiLU
    act = got("--model_act LeakyReLU --model_act_negative_slope 0.3")["act"]
    assert act.keywords == {"negative_slope": 0.3}
    norm = got("--model_norm_bias false")["norm"](3)
    assert (norm.eps, norm.bias, norm.normalized_shape) == (1e-6, None, (3,))


def test_a_callable_is_an_instance_or_a_function():
    assert got("--model_transform Shift --model_transform_by 3")["transform"](1) == 4
    assert got("--model_transform times --model_transform_factor 5")["transform"](2) == 10
    assert got("--model_transform torch.tanh")["transform"] is torch.tanh


def test_a_dict_takes_pairs_or_a_mapping():
    assert got("--model_gains a=1 b-c=2.5")["gains"] == {"a": 1, "b-c": 2.5}
    assert from_file("gains: {name: 1, class: 2}")["gains"] == {"name": 1, "class": 2}
    for bad in ("a", "a=x", "a=1 a=2"):
        with pytest.raises(UserError, match="--model_gains: expected KEY=VALUE pairs"):
            config_of(f"--model_gains {bad}")


@given(st.dictionaries(st.text("ab *.-", min_size=1), st.floats(allow_nan=False), min_size=1))
def test_any_dict_survives_the_command_line(gains):
    words = " ".join(shlex.quote(f"k{key}={value!r}") for key, value in gains.items())
    assert config_of(f"--model_gains {words}")["model_gains"] == {
        f"k{k}": v for k, v in gains.items()
    }


def test_lists_come_from_a_file_and_their_items_have_flags():
    text = "transforms: [{class: Shift, by: 2}, times, {_target_: mine.Shift}]"
    transforms = from_file(text, "--model_transforms_2_by 7")["transforms"]
    assert [each(1) for each in transforms] == [3, 2, 8]
    (only,) = from_file(text, "--model_transforms Shift")["transforms"]
    assert only.by == 1
    assert from_file("transforms: []")["transforms"] == []


def test_weighted_losses_are_records_or_pairs():
    text = "losses: [{loss: L1Loss, weight: 0.5}, {loss: {class: HuberLoss, delta: 2}}]"
    first, second = from_file(text)["losses"]
    assert (first.weight, second.weight, second.loss.delta) == (0.5, 1, 2)
    ((loss, weight),) = from_file("pairs: [[{class: HuberLoss, delta: 3}, 0.1]]")["pairs"]
    assert (loss.delta, weight) == (3, 0.1)


def test_hydra_s_keys_work_even_without_an_annotation():
    Path("hydra.yaml").write_text("""
        model:
          _target_: mine.Net
          anything: {_target_: torch.nn.Linear, in_features: 2, out_features: 3}
          encoder: {_target_: mine.Patch, width: 3}
        optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.5}
    """)
    _, values = split_command(["--task", "generic", "--config", "hydra.yaml"])
    config = resolve(with_config_files([Layer(COMMAND_LINE, values)]))
    model = build(resolve([Layer("file", config.stored(()))]), "model")
    assert model.got["anything"].out_features == model.encoder.width == 3
    assert (config.factories["optimizer"], config["optimizer_lr"]) == (torch.optim.SGD, 0.5)
    assert from_file("anything: {_target_: torch.nn.GELU, _partial_: true}")["anything"] is nn.GELU


def test_another_class_drops_only_the_flags_of_the_one_that_it_replaces(cli):
    text = "encoder: {class: Patch, width: 3}\n  encoder_depth: 5"
    flags = "--model_encoder Twice --model_encoder_inner Patch"
    arguments = from_file(text, flags)
    assert (arguments["encoder"].width, arguments["encoder_depth"]) == (8, 5)
    assert "left out: model_encoder_width" in cli(RUN, "--config run.yaml", flags).err
    assert from_file(text, "--model_encoder mine.Patch")["encoder"].width == 3
    assert from_file(text, "--model_encoder none")["encoder"] is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model_encoder Pach", "did you mean Patch?"),
        ("--model_encoder_width 3", "first name a class with --model_encoder"),
        ("--model_encoder Patch --model_encoder_widht 3", "did you mean --model_encoder_width?"),
        ("--model_encoder Twice", "--model_encoder_inner is required by --model_encoder Twice"),
        ("--model_extra_note x", "--model_extra_size is required"),
        ("--model_config_head_hidden 0", "--model_config_head Head: hidden must be positive"),
        ("--model_config_depth deep", "--model_config_depth: expected a whole number"),
        ("--model_pool none", "--model_pool: it cannot be none"),
        ("--model_mean 1", "cannot be set with a flag: no flag can make its type, Tensor | None"),
        ("--model_transforms Shift --model_transforms_1_by 2", "has no such item"),
        ("--model_transforms 201", "from 0 to 200"),
        (f"--model_config{'_next' * 30}_depth 1", "nested more than 20 deep"),
    ],
)
def test_a_mistake_gets_one_line(cli, flags, cause):
    assert cause in cli.refusal(RUN, flags)


def test_help_print_config_and_completion_show_nested_flags(cli):
    flags = "--task generic --model Net --model_encoder Patch"
    text = " ".join(cli(flags, "--help").out.split())
    assert "--model_config_head_hidden INT The units in the head. (default: 4)" in text
    assert "--model_encoder NAME One of Patch, Twice; or a dotted path. (default: None)" in text
    assert "--model_encoder_width INT" in text
    assert "(mean) This parameter cannot be set: no flag can make its type, Tensor | None" in text
    printed = " ".join(cli(flags, "--model_encoder_width 3 --print_config").out.split())
    assert "model_encoder_width: 3 # command line" in printed
    assert complete(f"runner {flags} --model_encoder_w") == ["--model_encoder_width"]
    assert complete(f"runner {flags} --model_encoder_act GE") == ["GELU"]
    assert complete("runner --task generic --model Net --model_transforms Sh") == ["Shift"]


def test_nested_flags_are_stored_and_resumed(cli, signal_at):
    flags = f"{RUN} --model_encoder Patch --model_encoder_act GELU --model_config_head_hidden 3"
    flags += " --training_dataset_transforms Shift times --training_dataset_transforms_0_by 0.5"
    cli(flags, "--save whole")
    assert cli.attempt(flags, signal_at(step=3)).status == 143
    function = "--training_dataset_transforms_1 times"
    assert cli.refusal("--resume").endswith(function)
    assert cli("--resume --callback none", function).out.count(" and is now ") == 1  # the callback
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")
    assert isinstance(runner.load_model("work").encoder.layers[1], nn.GELU)
    cli("--config whole/config.yaml --save again")
    assert same_weights(f"whole/{LATEST}", f"again/{LATEST}")


def test_a_stage_can_change_a_nested_list(cli, signal_at):
    Path("run.yaml").write_text("""
        training_dataset: {class: Points, transforms: [{class: Shift, by: 2}, Shift]}
        stages:
          - epochs: 1
          - {epochs: 1, training_dataset: {transforms: [{class: Shift, by: 2}]}}
    """)
    flags = "--task generic --model Net --loss MSELoss -nw 0 -b 2 --config run.yaml"
    assert "Later settings win" not in cli(flags, "--save whole").out
    assert cli.attempt(flags, "--save work", signal_at(step=2)).status == 143
    cli("--resume --callback none")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")


def test_a_checkpoint_never_imports_a_nested_class(cli):
    write_plugin("import torch\nclass Act(torch.nn.ReLU): ...\nopen('imported', 'w')", "other.py")
    cli(RUN, "--model_act other.Act")
    del sys.modules["other"]
    Path("imported").unlink()
    line = cli.refusal("--resume --total_epochs 3")
    assert line.endswith("run: runner --resume --total_epochs 3 --model_act other.Act")
    assert not Path("imported").exists()
    cli(line.partition("run: runner")[2])


def test_a_checkpoint_keeps_its_class_when_a_plugin_takes_the_name(cli):
    cli(RUN, "--model_act GELU")
    runner.register(type("GELU", (nn.ReLU,), {"__module__": "newer"}), kind="model")
    assert type(runner.load_model("work").head[1]) is nn.GELU


def test_a_shared_flag_is_an_error_that_names_both_parameters(cli):
    write_plugin(
        """
        from mine import Head, Net

        class Required(Net):
            def __init__(self, head: Head, head_hidden: int = 1):
                super().__init__()

        class Older(Net):
            def __init__(self, head: Head = Head(), head_hidden: int = 1):
                super().__init__(encoder_depth=head_hidden)
        """,
        "plugins/shared.py",
    )
    line = cli.refusal(RUN, "--model Required")
    assert (
        "--model_head_hidden would set both Required.head_hidden and Required.head.hidden" in line
    )
    assert "would set both" in cli.refusal(RUN, "--model Older --model_head_dropout 0.1")
    # A command from before records had flags goes on working.
    assert "sets only the first" in cli(RUN, "--model Older --model_head_hidden 5").err
    assert runner.load_model("work").got["encoder_depth"] == 5


def test_a_class_method_is_a_component_and_its_kwargs_are_flags(cli):
    write_plugin(
        """
        import os
        from mine import Net

        class Hub:
            @classmethod
            def load(cls, name_or_path: str | os.PathLike[str], **kwargs):
                return Net(anything=(name_or_path, kwargs))

        def ignoring(**kwargs):
            return Net()
        """,
        "hub.py",
    )
    flags = "--model hub.Hub.load --model_name_or_path org/net --model_labels 10"
    cli(DATA, flags, "--model_trust_remote_code true --total_epochs 1")
    with pytest.raises(UserError, match="add --model_trust_remote_code True"):
        runner.load_model("work", model="hub.Hub.load")
    model = runner.load_model("work", model="hub.Hub.load", model_trust_remote_code=False)
    assert model.got["anything"] == ("org/net", {"labels": 10, "trust_remote_code": False})
    assert (
        "did you mean --model_name_or_path?"
        in cli.attempt(DATA, "--model hub.Hub.load --model_name_or_pth x").err
    )
    assert "no such flag" in cli.refusal(DATA, "--model hub.ignoring --model_girth 3")


def test_a_nested_class_gets_the_number_of_classes(cli):
    write_plugin(
        """
        from dataclasses import dataclass
        from torch import nn

        @dataclass
        class Sizes:
            num_classes: int

        class Flat(nn.Linear):
            def __init__(self, sizes: Sizes):
                super().__init__(3, sizes.num_classes)

            def forward(self, images):
                return super().forward(images.mean((2, 3)))
        """,
        "plugins/flat.py",
    )
    cli("--task classify --model Flat --total_steps 1 --skip_validation --image_size 8 -nw 0")
    classes = torch.load("work/Flat_checkpoint.pth.tar")["facts"]["classes"]
    assert runner.load_model("work").out_features == len(classes) > 1


@pytest.mark.slow
def test_a_sweep_varies_nested_classes_and_fields(cli):
    varied = "--vary model_encoder=Patch,none --vary model_encoder_act=GELU,Tanh"
    cli("sweep", RUN, varied, "--vary model_config_head_hidden=2,3 --total_epochs 1")
    files = Path("work").rglob("config.yaml")
    models = [build(config_of(f"--config {path}"), "model") for path in files]
    shapes = {(type(m.encoder.layers[1]).__name__, m.head[0].out_features) for m in models}
    assert len(models) == 6 and shapes == {(a, n) for a in ("GELU", "Tanh", "ReLU") for n in (2, 3)}


def test_a_checkpoint_cannot_call_a_plugin_s_helper(cli):
    write_plugin("def note(path):\n    open(path, 'w').close()", "plugins/helpers.py")
    cli(RUN)
    contents = torch.load(f"work/{LATEST}")
    contents["config"]["model_anything"] = {"class": "note", "path": "called"}
    torch.save(contents, "changed.pth")
    with pytest.raises(UserError, match="note is called only if the command names it"):
        runner.load_model("changed.pth")
    assert not Path("called").exists()


def test_odd_defaults_are_kept(cli):
    write_plugin(
        """
        from dataclasses import dataclass
        from mine import Net

        @dataclass
        class Positive:
            size: int = 0

            def __post_init__(self):
                assert self.size

        class Odd(Net):
            def __init__(self, skips={(0, 1): 2.0}, sizes: Positive = Positive(4)):
                super().__init__(anything=(skips, sizes.size))

        def small(**kwargs) -> Net:
            return Net(**kwargs)
        """,
        "plugins/odd.py",
    )
    cli(RUN, "--model Odd")
    assert runner.load_model("work").got["anything"] == ({(0, 1): 2.0}, 4)
    assert build(config_of("--model odd.small --model_act GELU"), "model").got["act"] is nn.GELU
