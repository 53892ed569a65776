"""Reading and writing checkpoint files, including damaged and foreign ones."""

import io
import os
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner.checkpoint.io import read_checkpoint
from runner_flow.models import FlowNet2S
from support import LATEST, QUICK, Constant, logged, make_sintel, result

WEIGHTS = {"flow": torch.tensor([3.0, 0.0])}


def as_bytes(contents, zipped=True):
    buffer = io.BytesIO()
    torch.save(contents, buffer, _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


def flownet2_pytorch_bytes(state_dict, epoch):
    """Make a checkpoint like flownet2-pytorch's: unzipped, on a GPU, with a NumPy 1 scalar."""
    contents = {"arch": "X", "epoch": epoch, "state_dict": state_dict, "best_EPE": np.float64(1.5)}
    data = as_bytes(contents, zipped=False).replace(b"numpy._core", b"numpy.core")
    assert b"X\x03\0\0\0cpu" in data and b"numpy.core.multiarray" in data
    return data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0", 1)


def test_a_checkpoint_has_the_flownet2_pytorch_keys_and_no_pickled_objects(cli):
    cli(QUICK)
    checkpoint = torch.load(f"work/{LATEST}", weights_only=True)
    assert (checkpoint["arch"], checkpoint["epoch"], checkpoint["runner_format"]) == (
        "TinyFlow",
        1,
        1,
    )
    assert checkpoint["best_EPE"] == result()["metrics"]["EPE"]
    assert Path("work/TinyFlow_train-checkpoint.pth.tar").samefile(f"work/{LATEST}")


def test_the_architecture_of_a_flownet2_pytorch_checkpoint_is_recognised(cli):
    state = {k: v for k, v in FlowNet2S(True).state_dict().items() if "num_batches" not in k}
    Path("old.pth.tar").write_bytes(flownet2_pytorch_bytes(state, epoch=0))
    data = f"--evaluate --resume old.pth.tar --validation_dataset_root {make_sintel()} -nw 0"
    screen = cli(data)
    assert "--model FlowNet2S" in screen.out and "--model_batchNorm" in screen.out
    assert "holds FlowNet2S weights, which do not fit --model TinyFlow" in cli.refusal(
        data, "--model TinyFlow"
    )
    assert "do not fit FlowNet2S; tensors: 10 missing" in cli.refusal(data, "--model_batchNorm no")


def test_a_flownet2_pytorch_checkpoint_resumes_at_its_stored_epoch(cli, register):
    register("model", Constant)
    Path("old.pth.tar").write_bytes(flownet2_pytorch_bytes(WEIGHTS, epoch=7))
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
def test_common_state_dict_layouts_load(contents):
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
def test_a_bad_checkpoint_is_refused_with_its_cause(cli, data, cause):
    if data is not None:
        Path("bad.pth").write_bytes(data)
    line = cli.refusal("--inference --resume bad.pth")
    assert line.startswith("runner: --resume bad.pth: ") and cause in line
    assert not Path("ran").exists() and not Path("work").exists()


@pytest.mark.parametrize("zipped", [True, False])
@given(data=st.data())
def test_a_checkpoint_truncated_anywhere_is_refused(zipped, data):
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


def save_and_read(contents, **options):
    torch.save(contents, "a.pth", **options)
    return read_checkpoint(Path("a.pth"), "weights")


@given(st.integers(0, 4 * 64 - 1), st.integers(0, 7))
def test_one_flipped_bit_in_a_tensor_is_noticed(offset, bit):
    tensor = torch.arange(64.0)
    data = bytearray(as_bytes({"flow": tensor}))
    data[data.index(tensor.numpy().tobytes()) + offset] ^= 1 << bit
    Path("a.pth").write_bytes(data)
    with pytest.raises(UserError, match="does not match its checksum"):
        read_checkpoint(Path("a.pth"), "weights")


def test_a_file_that_was_saved_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        assert save_and_read(WEIGHTS).weights["flow"].tolist() == [3, 0]
    finally:
        torch.serialization.set_crc32_options(True)


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(PLAIN, st.integers(3, 5), st.booleans())
def test_newer_pickle_protocols_give_the_same_values(value, protocol, zipped):
    contents = {"runner_format": 1, "state_dict": WEIGHTS, "config": {"a": value, "b": value}}
    checkpoint = save_and_read(
        contents, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    assert checkpoint.config == contents["config"]
    assert checkpoint.weights["flow"].tolist() == [3, 0]


@pytest.mark.parametrize("protocol", [2, 4])
def test_namespaces_paths_and_numpy_scalars_beside_the_weights_load(protocol):
    arguments = Namespace(lr=0.1, data=Path("/data"), sizes=[1, 2], skip={"a"})
    model = torch.nn.BatchNorm1d(2).state_dict()
    contents = {"state_dict": model, "args": arguments, "metric": np.float64(1)}
    assert save_and_read(contents, pickle_protocol=protocol).weights.keys() == model.keys()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_no_protocol_runs_code(protocol, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    contents = {"state_dict": WEIGHTS, "args": Namespace(hook=Payload())}
    with pytest.raises(UserError, match="mkdir"):
        save_and_read(contents, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert not Path("ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mapped files from /proc")
@pytest.mark.parametrize(("platform", "is_mapped"), [("linux", True), ("win32", False)])
def test_on_windows_the_file_is_not_kept_mapped(monkeypatch, platform, is_mapped):
    torch.save(WEIGHTS, "a.pth")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        checkpoint = read_checkpoint(Path("a.pth"), "resume")
    assert (str(Path("a.pth").absolute()) in Path("/proc/self/maps").read_text()) == is_mapped
    assert checkpoint.weights


def test_a_mid_epoch_checkpoint_shows_the_same_epoch_everywhere(cli, signal_at):
    stopped = cli.attempt(QUICK, "--total_epochs 2", signal_at(4))
    assert logged()[-1]["epoch"] == 2 and stopped.status == 143
    assert "Epoch 2, step 4" in cli(f"inspect work/{LATEST}").out
    assert "(epoch 2)" in cli(f"--evaluate -nw 0 --weights work/{LATEST}").out
