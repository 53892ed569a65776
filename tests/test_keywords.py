"""`runner.run` with objects: a model, a loss, datasets, DataLoaders and metrics."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import runner
from runner.builtin.metrics import MAE
from runner_flow.datasets import SyntheticFlow
from support import Constant, weights

X = torch.linspace(-1, 1, 32).view(16, 2)
DATA = TensorDataset(X, X.sum(1, keepdim=True))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.1), nn.Linear(4, 1))


def train(model, **flags):
    objects = {"loss": nn.MSELoss(), "training_dataset": DATA, "validation_dataset": DATA}
    settings = {"batch_size": 4, "total_epochs": 2, "number_workers": 0, "optimizer_lr": 0.05}
    return runner.run(model=model, **(objects | settings | flags))


def same(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


class Stop:
    def logged(self, record):
        if record.step == 3:
            signal.raise_signal(signal.SIGTERM)


def test_that_very_model_is_trained():
    model = net()
    result = train(model, metrics=[MAE()], validation_frequency=1)
    assert result.model is model and not model.training and not same(model, net())
    assert result.metrics["MAE"] == pytest.approx(F.l1_loss(model(X), DATA.tensors[1]).item())
    phases = [row["phase"] for row in result.history]
    assert phases == 2 * [*["training"] * 4, "validation"]
    assert torch.load(result.checkpoint)["config"]["model"] == "object.Sequential"
    assert same(runner.load_model(result.checkpoint, model=net()), model)


def test_a_run_resumes_when_it_gets_the_objects_again(cli):
    whole = train(net(), save="whole").model
    with pytest.raises(runner.UserError, match="with the same objects, and resume=True"):
        train(net(), callback=Stop())
    assert "it was a Sequential object" in cli.refusal("--resume")
    resumed = train(net(), resume=True, callback=None)
    assert same(resumed.model, whole) and len(resumed.history) == 9
    for finished in ({}, {"skip_validation": True}):
        assert same(train(net(), resume=True, **finished).model, whole)


def test_evaluation_uses_the_object_s_own_weights(capsys):
    train(net())
    model = net()
    scored = train(model, evaluate=True, fp16=True, optimizer_lr=1e-3)
    assert same(model, net()) and "RANDOM" not in capsys.readouterr().err
    expected = F.mse_loss(model.eval()(X), DATA.tensors[1]).item()
    assert scored.metrics["MSELoss"] == pytest.approx(expected, rel=1e-2)


def test_inference_needs_only_the_objects_that_it_uses():
    train(net())
    result = runner.run(inference=True, resume="work", model=net(), inference_dataset=[*X[:3]])
    assert len(list(result.outputs[0].iterdir())) == 3


@pytest.mark.parametrize("fp16", [False, True])
def test_the_model_lasts_through_stages_and_ends_in_fp32(fp16):
    stages = [{"epochs": 1, "freeze": ["2"]}, {"epochs": 1, "freeze": ["0"]}]
    model = net()
    result = train(model, stages=stages, fp16=fp16, keep_checkpoints="all")
    first = weights("work/Sequential_epoch-1.pth.tar")
    assert first["2.weight"].equal(net()[2].weight) and not first["0.weight"].equal(net()[0].weight)
    assert model[0].weight.equal(first["0.weight"]) and not model[2].weight.equal(first["2.weight"])
    torch.testing.assert_close(model.state_dict(), weights(result.checkpoint), rtol=0, atol=0)


class Seen:
    def __init__(self):
        self.batches = []

    def batch_finished(self, step, batches, predictions):
        self.batches += [batch.inputs for batch in batches]


def batches_of(loader):
    seen = Seen()
    runner.run(model=net(), loss=F.mse_loss, training_dataset=loader, total_epochs=1, callback=seen)
    return seen.batches


def test_a_dataloader_gives_its_batch_size_collate_fn_and_sampler():
    def doubled(items):
        return [2 * torch.stack(part) for part in zip(*items, strict=True)]

    batches = batches_of(DataLoader(DATA, 8, shuffle=True, collate_fn=doubled))
    assert len(batches) == 2 and torch.cat(batches).abs().max() == 2
    (batch,) = batches_of(DataLoader(DATA, 2, sampler=SubsetRandomSampler([0, 15])))
    assert batch.sort(0).values.equal(X[[0, 15]])
    sampler = WeightedRandomSampler([1] + [0] * 15, 16)
    assert torch.cat(batches_of(DataLoader(DATA, 4, sampler=sampler))).eq(X[0]).all()
    with pytest.raises(runner.UserError, match="cannot resume the sampler list"):
        batches_of(DataLoader(DATA, 2, sampler=[0, 1]))


class Wrapper(nn.Module):
    def __init__(self, body: nn.Module, act: type[nn.Module] = nn.ReLU, scale=None):
        super().__init__()
        self.body, self.act, self.scale = body, act(), scale

    def forward(self, x):
        return self.act(self.body(x)) * self.scale


def test_a_parameter_takes_a_class_or_an_object():
    body, scale = net(), torch.tensor(2.0)
    before = copy.deepcopy(body)
    model = train(
        Wrapper, task="generic", model_body=body, model_act=nn.GELU, model_scale=scale
    ).model
    assert model.body is body and model.scale is scale and isinstance(model.act, nn.GELU)
    assert not same(body, before)
    with pytest.raises(runner.UserError, match=r"runner\.run\(model_body=\.\.\., resume=True\)"):
        runner.load_model("work", model=Wrapper)


def test_an_object_of_a_task_s_class_implies_that_task():
    data = SyntheticFlow(length=2, size=(16, 16), slot="validation_dataset")
    result = runner.run(model=Constant(), validation_dataset=data, evaluate=True, number_workers=0)
    assert result.metrics["EPE"] == pytest.approx(result.metrics["zero_flow_EPE"])


def test_a_later_run_trains_what_an_earlier_one_froze():
    model = net()
    train(model, freeze=["0"])
    assert model[0].weight.equal(net()[0].weight)
    train(model)
    assert not model[0].weight.equal(net()[0].weight)


def test_lr_scale_finds_a_tied_weight_by_any_of_its_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
    model[1].weight = model[0].weight
    before = copy.deepcopy(model)
    train(model, lr_scale={"1.weight": 0})
    assert model[0].weight.equal(before[0].weight) and not model[0].bias.equal(before[0].bias)
