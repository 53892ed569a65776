"""`--weights model.onnx`: running and scoring an exported file."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import runner
from footage import scene_image, write_video
from runner_flow.formats import read_flow
from support import exports_onnx, result

pytestmark = exports_onnx
DATA = "--validation_dataset SyntheticFlow --validation_dataset_length 3 -b 2 -nw 0"


class Blur(nn.Module):
    size_multiple = 4

    def __init__(self, defect: str = "", earlier: int = 0):
        super().__init__()
        torch.manual_seed(0)
        self.defect, self.earlier_frames = defect, earlier
        self.layer = nn.Conv2d(6 + 3 * earlier, 2, 1)

    def forward(self, frames):
        if self.defect == "fixed":
            frames = frames.view(len(frames), *frames.shape[1:])
        flow = 9 * self.layer(frames.flatten(1, 2))
        return 2 * flow if self.defect == "size" and frames.shape[-1] > 1000 else flow


@pytest.fixture
def blur(register):
    register("model", Blur)
    write_video("clip.mp4", [scene_image(x) for x in range(4)])
    return "--model Blur --input_range 0 1"


def assert_same_flow(first, second):
    paths = sorted(Path(first, "flow").iterdir())
    assert len(paths) == 3
    for path in paths:
        flow = read_flow(path)
        assert np.abs(flow - read_flow(Path(second, "flow", path.name))).max() < 1e-4 < flow.std()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        *(
            pytest.param(f"--model_{each}", marks=pytest.mark.slow)
            for each in ("earlier 1", "defect fixed")
        ),
    ],
)
def test_it_gives_the_flow_and_the_scores_of_its_model(cli, blur, flags):
    size = "{} {}".format(*np.shape(scene_image(0))[:2])
    cli("export a.onnx --size", size, blur, flags)
    cli("flow clip.mp4 --output torch", blur, flags)
    assert not cli("flow clip.mp4 --output onnx --weights a.onnx").err
    assert_same_flow("torch", "onnx")
    repeated = cli("flow clip.mp4 --output twice --weights a.onnx --input_range 0 1 --batch_size 2")
    assert "--input_range has no effect" in repeated.err and "memory_budget" not in repeated.err
    assert_same_flow("torch", "twice")
    cli("--evaluate --save a", DATA, "--validation_dataset_size", size, blur, flags)
    cli("--evaluate --save b --weights a.onnx", DATA, "--validation_dataset_size", size)
    assert result("b")["metrics"] == pytest.approx(result("a")["metrics"])


def test_a_dynamic_file_takes_frames_of_any_size(cli, blur):
    assert "input: batch×3×2×height×width" in cli("export a.onnx --dynamic", blur).out
    cli("flow clip.mp4 --output torch", blur)
    cli("flow clip.mp4 --output onnx --weights a.onnx")
    assert_same_flow("torch", "onnx")


@pytest.mark.slow
def test_a_model_that_depends_on_the_size_is_not_exported_as_dynamic(cli, blur):
    assert "--dynamic" in cli.refusal("export a.onnx --dynamic --model_defect size", blur)
    assert "only be exported for one" in cli.refusal("export a.onnx --dynamic --model TinyFlow")
    assert "--dynamic is for ONNX" in cli.refusal("export a.safetensors --dynamic", blur)
    assert not list(Path().glob("a.*"))


def test_mistakes_are_named(cli, blur):
    cli("export a.onnx --size 8 12", blur)
    flow = "flow clip.mp4 --overwrite --weights"
    assert "takes inputs of 3×2×8×12, and these are" in cli.refusal(flow, "a.onnx")
    assert "no effect on an ONNX file" in cli.refusal(flow, "a.onnx --amp bf16")
    assert "cannot be trained" in cli.refusal("--weights a.onnx --training_dataset SyntheticFlow")
    assert "cannot be exported again" in cli.refusal("export b.onnx --weights a.onnx")
    assert "OnnxModel" in cli("inspect a.onnx").out
    whole = Path("a.onnx").read_bytes()
    for length in (2, len(whole) // 2, len(whole) - 1):
        Path("cut.onnx").write_bytes(whole[:length])
        assert "truncated or damaged" in cli.refusal(flow, "cut.onnx")
    external = {"save_as_external_data": True, "size_threshold": 0}
    onnx.save(onnx.load("a.onnx"), "split.onnx", **external)
    assert "in another file" in cli.refusal(flow, "split.onnx")


@pytest.mark.slow
def test_a_file_without_settings_runs_with_a_warning_as_other_weights(cli, blur):
    cli("export a.onnx --dynamic", blur)
    cli("flow clip.mp4 --output first --weights a.onnx")
    graph = onnx.load("a.onnx")
    del graph.metadata_props[:]
    graph.metadata_props.add(key="author", value="not JSON")
    onnx.save(graph, "a.onnx")
    assert "does not name its task" in cli("flow clip.mp4 --output second --weights a.onnx").err
    assert_same_flow("first", "second")
    assert "other weights" in cli.attempt("flow clip.mp4 --output first --weights a.onnx").err


def test_the_dynamic_axes_of_another_program_take_any_size():
    images, result = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 3, "height", "width"])
        for name in ("images", "result")
    )
    node = onnx.helper.make_node("Neg", ["images"], ["result"])
    graph = onnx.helper.make_graph([node], "other", [images], [result])
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), "other.onnx")
    model = runner.load_model("other.onnx", task="generic")
    assert torch.equal(model(torch.ones(1, 3, 5, 7)), -torch.ones(1, 3, 5, 7))
