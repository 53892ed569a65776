"""The Python API: `runner.run` and `runner.load_model`."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from setproctitle import getproctitle

import runner
from runner.builtin import Accuracy, ConvMuon
from runner.components import registry
from runner_distill import Prune
from runner_flow.models import TinyFlow
from support import (
    BEST,
    LATEST,
    QUICK,
    Constant,
    result,
    same_weights,
    start,
    weights,
    write_plugin,
)

SETTINGS = {
    "model": {"class": "TinyFlow", "levels": 2},
    "batch_size": 2,
    "number_workers": 0,
    "crop_size": (16, 24),
    "total_epochs": 1,
    "training_dataset": {"class": "SyntheticFlow", "length": 6},
    "validation_dataset": {"class": "SyntheticFlow", "length": 3, "size": [24, 32]},
}


def test_run_gives_the_same_result_as_the_command(cli):
    cli(QUICK, "--optimizer_lr 0.01 --save command")
    title = getproctitle()
    done = runner.run(SETTINGS | {"optimizer_lr": 5}, optimizer_lr=0.01, save=Path("python"))
    assert same_weights(done.checkpoint, f"command/{LATEST}") and getproctitle() == title
    assert done.metrics == done.best == result("command")["metrics"]
    assert (done.samples, done.epoch, done.step) == (3, 1, 3)
    assert (done.folder, done.best_checkpoint) == (Path("python"), Path("python", BEST))

    again = runner.run(Path("python/config.yaml"), save="again")
    assert same_weights(again.checkpoint, done.checkpoint)
    assert runner.run(resume="again", skip_validation=True).metrics == done.metrics
    flow = runner.run(weights="again", inference=True, save_flow=True, inference_n_batches=1)
    assert (flow.outputs[0] / "000000.flo").exists() and flow.checkpoint is None


def test_a_slot_takes_a_class():
    settings = {flag: value for flag, value in SETTINGS.items() if flag != "model"}
    stages = [{"epochs": 1}, {"epochs": 1, "optimizer": {"class": torch.optim.SGD, "lr": 1}}]
    done = runner.run(settings, model=Constant, model_u=2, stages=stages, total_epochs=2)
    stored = torch.load(done.checkpoint, weights_only=True)["config"]
    assert (stored["model"], stored["model_u"], stored["optimizer"]) == (
        "support.Constant",
        2,
        "SGD",
    )
    assert type(runner.load_model(done.checkpoint)) is Constant


def test_a_built_in_class_is_stored_by_its_name(cli):
    classes = {"strategy": Prune, "optimizer": ConvMuon, "loss": torch.nn.MSELoss}
    runner.run(SETTINGS, **classes, strategy_sparsity=0.5)
    stored = torch.load(f"work/{LATEST}", weights_only=True)["config"]
    assert [stored[slot] for slot in classes] == ["Prune", "ConvMuon", "MSELoss"]
    assert start("--resume work --total_epochs 2").wait() == 0


def test_a_metric_given_as_a_class_is_scored_under_the_class_name():
    data = [(torch.zeros(2), 0), (torch.ones(2), 1)]
    pairs = type("Pairs", (), {"__len__": lambda _: 2, "__getitem__": lambda _, n: data[n]})
    flags = {"task": "generic", "loss": "CrossEntropyLoss", "validation_dataset": pairs}
    done = runner.run(flags, model=torch.nn.Identity, metrics=[Accuracy], evaluate=True)
    assert done.metrics["Accuracy"] == 50


def test_load_model_returns_the_best_weights_in_eval_mode_without_side_effects(cli, capsys):
    cli(QUICK)
    state = torch.get_rng_state()
    model = runner.load_model("work")
    assert type(model) is TinyFlow and model.levels == 2 and not model.training
    torch.testing.assert_close(dict(model.state_dict()), weights(f"work/{BEST}"), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and capsys.readouterr() == ("", "")

    torch.save({"flow": torch.tensor([3.0, 4.0])}, "bare.pth")
    assert runner.load_model("bare.pth", model=Constant).flow.tolist() == [3, 4]
    with pytest.raises(runner.UserError, match="architecture is unknown"):
        runner.load_model("bare.pth")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"batchsize": 2}, "did you mean --batch_size"),
        ({"batch_size": 0}, "at least 1"),
        ({"optimizer": torch.optim.SGD(Constant().parameters())}, "give the class"),
        ({"print_config": True}, "only for the command"),
    ],
)
def test_bad_input_raises(flags, cause):
    with pytest.raises(runner.UserError, match=cause):
        runner.run(**flags)


def test_a_class_from_a_local_plugin_is_stored_by_its_name(cli, monkeypatch):
    write_plugin("from support import Constant\nclass Net(Constant): ...")
    monkeypatch.syspath_prepend(".")
    runner.run(SETTINGS, model=import_module("plugins.mine").Net)
    assert "model: Net" in cli("--resume work --print_config").out


def test_a_class_defined_in_a_script_can_move_to_a_plugin(cli):
    runner.run(SETTINGS, model=type("Net", (Constant,), {"__module__": "__main__"}), model_u=7)
    registry.remove(lambda component: component.name == "Net")
    assert "as model=Net, or move it" in cli.refusal("--resume work")
    write_plugin("from support import Constant\nclass Net(Constant): ...")
    assert cli("--resume work --total_epochs 2").out.count(" was ") == 1


def test_a_metric_may_subclass_the_protocol(cli, register):
    class Count(runner.Metric):
        # The attribute `pictures` must not be mistaken for a hook.
        higher_is_better, pictures = None, 0

        def update(self, prediction, batch):
            self.pictures += len(batch)

        def compute(self):
            return self.pictures

    register("metric", Count)
    assert "Count 3.0000" in cli(QUICK, "--metrics EPE Count").out


def test_a_model_whose_train_returns_nothing_can_be_loaded(register):
    class Unchained(Constant):
        def train(self, mode=True):
            super().train(mode)

    register("model", Unchained)
    torch.save(Unchained(3.0, 4.0).state_dict(), "flow.pth")
    assert not runner.load_model("flow.pth", model="Unchained").training
    predictor = runner.load_predictor(weights="flow.pth", model="Unchained")
    assert predictor(torch.zeros(1, 3, 2, 8, 8))[0, :, 0, 0].tolist() == [3, 4]


def test_an_error_from_a_nested_load_starts_with_the_calling_component_s_flag(cli, register):
    def Perceptual():
        return runner.load_model("net.pth", model="refusing")

    def refusing():
        raise runner.UserError("it is too wide", parameter="width")

    torch.save({"weight": torch.zeros(1)}, "net.pth")
    register("model", refusing)
    register("loss", Perceptual)
    line = cli.refusal(QUICK, "--loss Perceptual")
    assert line == "runner: --loss Perceptual: --width: it is too wide"
