import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner.engine.checkpoints import read_checkpoint
from runner_flow.models import FlowNet2S
from support import LATEST, QUICK, Constant, logged, make_sintel, result

WEIGHTS = {"flow": torch.tensor([3.0, 0.0])}


def as_bytes(contents, zipped=True):
    buffer = io.BytesIO()
    torch.save(contents, buffer, _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


def as_flownet2_pytorch_saves(state_dict, epoch):
    """Not zipped, on a GPU, and with a scalar from NumPy 1."""
    contents = {"arch": "X", "epoch": epoch, "state_dict": state_dict, "best_EPE": np.float64(1.5)}
    data = as_bytes(contents, zipped=False).replace(b"numpy._core", b"numpy.core")
    assert b"X\x03\0\0\0cpu" in data and b"numpy.core.multiarray" in data
    return data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0", 1)


def test_ours_keeps_flownet2_pytorch_s_keys_and_needs_no_pickled_objects(cli):
    cli(QUICK)
    checkpoint = torch.load(f"work/{LATEST}", weights_only=True)
    assert (checkpoint["arch"], checkpoint["epoch"], checkpoint["runner_format"]) == (
        "TinyFlow",
        1,
        1,
    )
    assert checkpoint["best_EPE"] == result()["metrics"]["EPE"]
    assert Path("work/TinyFlow_train-checkpoint.pth.tar").samefile(f"work/{LATEST}")


def test_an_old_checkpoint_s_architecture_is_recognised(cli):
    state = {k: v for k, v in FlowNet2S(True).state_dict().items() if "num_batches" not in k}
    Path("old.pth.tar").write_bytes(as_flownet2_pytorch_saves(state, epoch=0))
    data = f"--evaluate --resume old.pth.tar --validation_dataset_root {make_sintel()} -nw 0"
    screen = cli(data)
    assert "* model: FlowNet2S\n  * model_batchNorm: True" in screen.out
    assert "holds FlowNet2S weights, which do not fit --model TinyFlow" in cli.refusal(
        data, "--model TinyFlow"
    )
    assert "do not fit FlowNet2S; tensors: 10 missing" in cli.refusal(data, "--model_batchNorm no")


def test_an_old_checkpoint_resumes_at_its_epoch(cli, register):
    register("model", Constant)
    Path("old.pth.tar").write_bytes(as_flownet2_pytorch_saves(WEIGHTS, epoch=7))
    flags = f"--resume old.pth.tar --training_dataset_root {make_sintel()} --crop_size 8 8 -nw 0"
    assert "name it with --model" in cli.refusal(flags)
    cli(flags, "--model Constant --total_epochs 7")
    rows = [(row["phase"], row["epoch"], row["EPE"]) for row in logged()]
    assert rows[:2] == [("validation", 6, 4), ("training", 7, 4)]


@pytest.mark.parametrize(
    "contents",
    [
        WEIGHTS,
        {"model": WEIGHTS},
        {"state_dict": {"module.flow": WEIGHTS["flow"]}},
        {"module._orig_mod.flow": WEIGHTS["flow"]},
        {"_orig_mod.module.flow": WEIGHTS["flow"]},
    ],
)
def test_common_layouts(contents):
    torch.save(contents, "w.pth")
    assert read_checkpoint(Path("w.pth"), "weights").weights["flow"].tolist() == [3, 0]


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "no such file"),
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Quota exceeded", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"just text", "not a PyTorch checkpoint"),
        (as_bytes(WEIGHTS)[:-30], "truncated"),
        (as_bytes(WEIGHTS, zipped=False)[:-3], "truncated"),
        (as_bytes([1]), "holds a list"),
        (as_bytes({"epoch": 1}), "holds no weights"),
        (as_bytes({"state_dict": WEIGHTS, "extra": Payload()}), "could run code"),
        (as_bytes({"state_dict": WEIGHTS, "runner_format": 2}), "newer than this runner's"),
        (as_bytes({"state_dict": WEIGHTS, "runner_format": 1, "config": 3}), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_checkpoint_gets_one_line(cli, data, cause):
    if data is not None:
        Path("bad.pth").write_bytes(data)
    line = cli.refusal("--inference --resume bad.pth")
    assert line.startswith("runner: --resume bad.pth: ") and cause in line
    assert not Path("ran").exists() and not Path("work").exists()


@pytest.mark.parametrize("zipped", [True, False])
@given(data=st.data())
def test_a_checkpoint_cut_anywhere_is_refused(zipped, data):
    whole = as_bytes({"state_dict": WEIGHTS}, zipped)
    Path("cut.pth").write_bytes(whole[: data.draw(st.integers(0, 10**6)) % len(whole)])
    with pytest.raises(UserError):
        read_checkpoint(Path("cut.pth"), "resume")


def test_a_checkpoint_cannot_choose_where_to_write(cli):
    cli(QUICK, "--save first")
    checkpoint = torch.load(f"first/{LATEST}", weights_only=True)
    checkpoint["config"]["save"] = "elsewhere"
    torch.save(checkpoint, "edited.pth")
    cli("--resume edited.pth --total_epochs 2")
    assert Path("work", LATEST).exists() and not Path("elsewhere").exists()


def test_a_folder_without_a_checkpoint_is_refused(cli):
    assert "holds no <Model>_checkpoint.pth.tar" in cli.refusal("--resume .")
    assert "--evaluate: typo holds no" in cli.refusal("--evaluate --save typo")
    assert "--resume: work holds no" in cli.refusal("--resume")
