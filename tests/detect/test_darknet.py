import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import runner
from detection_support import CFG, SHAPES, small_darknet
from runner_detect.models import Darknet, YoloNano, YOLOv3, YOLOv3Tiny
from runner_detect.models.darknet.cfg import format_cfg, parse_cfg
from runner_detect.models.darknet.layer_specs import build_specs
from runner_detect.models.darknet.layers import ACTIVATIONS, MaxPool, Route
from runner_detect.task import DetectTask
from support import result, weights

FLOATS = (4 * 4 + 4 * 27) + (4 * 8 + 8 * 18) + 2 * (7 + 7 * 8)


def write_weights(path="small.weights", count=FLOATS, header=(0, 2, 0, 9, 0)):
    small_darknet()
    numbers = np.arange(count, dtype="<f4")
    Path(path).write_bytes(struct.pack(f"<{len(header)}i", *header) + numbers.tobytes())


def test_darknet_outputs_match_opencv(shared):
    model, task = runner.load_model(shared / "data/darknet/yolo-fastest-1.1.weights"), DetectTask()
    frame = np.array(runner.read_image(shared / "parity/frames/frame_1.png"))
    with torch.no_grad():
        output = task.forward(model, torch.from_numpy(frame).permute(2, 0, 1)[None].float())
    found, theirs = task.raw_prediction(output)[0], np.load(shared / "parity/yolo-fastest-1.1.npz")
    boxes = torch.cat([(found[:, :2] + found[:, 2:4]) / 2, found[:, 2:4] - found[:, :2]], 1)
    np.testing.assert_allclose(boxes / torch.tensor([192, 128] * 2), theirs["boxes"], 0, 1e-3)
    np.testing.assert_allclose(found[:, 4], theirs["objectness"], 0, 1e-3)


@pytest.mark.parametrize(
    ("name", "scores"), [("1.1", [0.3167, 0.1479]), ("1.1-xl", [0.4126, 0.2293])]
)
@pytest.mark.slow
def test_darknet_map_matches_opencv(cli, shared, name, scores):
    data = (
        "--validation_dataset CocoDetection --validation_dataset_root",
        shared / "data/detection/tiny_coco",
    )
    file = shared / f"data/darknet/yolo-fastest-{name}.weights"
    cli("--evaluate -nw 0 --weights", file, *data)
    assert [result()["metrics"][key] for key in ("mAP50", "mAP")] == pytest.approx(scores, abs=0.01)


def test_a_published_file_is_written_back_unchanged(cli, shared):
    file = shared / "data/darknet/yolo-fastest-1.1.weights"
    cli("export again.weights --weights", file)
    assert Path("again.weights").read_bytes()[20:] == file.read_bytes()[20:]


@pytest.mark.parametrize(("model", "size"), [(YOLOv3, 248_007_048), (YOLOv3Tiny, 35_434_956)])
def test_the_built_in_cfgs_match_the_published_file_sizes(model, size):
    with torch.device("meta"):
        built = model()
    assert 20 + 4 * sum(t.numel() for t in built.state_dict().values() if t.ndim) == size
    assert [len(anchors) for anchors in built.anchors] == [3] * (3 if model is YOLOv3 else 2)


def test_nano_has_three_heads_and_four_million_parameters():
    model = YoloNano().eval()
    assert sum(map(torch.numel, model.parameters())) == pytest.approx(4e6, rel=0.05)
    shapes = [each.shape[1:] for each in model(torch.zeros(1, 3, 64, 96))]
    assert shapes == [(255, 2, 3), (255, 4, 6), (255, 8, 12)]


@pytest.mark.parametrize("header", [(0, 2, 0, 9, 0), (0, 1, 0, 9)])
def test_the_order_of_tensors_in_a_weights_file(header):
    write_weights(header=header)
    state = runner.load_model("small.weights").state_dict()
    names = ["norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "conv.weight"]
    assert [state[f"layers.0.{name}"].flatten()[0] for name in names] == [0, 4, 8, 12, 16]
    assert state["layers.6.conv.bias"][0] == 300
    assert state["layers.11.conv.weight"].flatten()[-1] == FLOATS - 1


@pytest.mark.parametrize(
    ("count", "cause"),
    [
        (FLOATS + 1, "for another network"),
        (FLOATS - 1, "is truncated"),
        (124 + 8, "is truncated"),
        (124, "--part_weights takes"),
        (0, "truncated"),
    ],
)
def test_a_weights_file_of_the_wrong_length_is_refused(cli, count, cause):
    write_weights(count=count)
    assert cause in cli.refusal("export x.safetensors --weights small.weights")


def test_a_backbone_fills_the_first_layers():
    write_weights("small.conv.2", 124)
    flags = {"model": "Darknet", "model_cfg": "small.cfg", "part_weights": "small.conv.2"}
    state = runner.load_predictor(**flags).model.state_dict()
    assert state["layers.0.conv.weight"].max() == 123 and state["layers.2.conv.weight"].max() < 1


def test_weights_without_a_cfg_beside_them(cli):
    write_weights("other.weights")
    assert "--model_cfg is required" in cli.refusal("export x.safetensors --weights other.weights")
    assert "Darknet" in cli("inspect other.weights").out
    Path("page.weights").write_text("<!DOCTYPE html><html></html>")
    assert "web page" in cli.refusal("export x.safetensors --weights page.weights")


def test_other_classes_get_new_heads_and_export_to_darknet(cli):
    cli(small_darknet(), SHAPES, "--total_epochs 1 --save two")
    cli("export two.weights --weights two")
    assert Path("two.names").read_text() == "oval\nbox\n"
    three = SHAPES.replace("kinds 2", "kinds 3")
    said = cli(
        "--weights two.weights",
        three,
        "--total_epochs 1 --optimizer_lr 0 --image_size 96 --resize stretch",
    ).out
    assert "start anew: layers.6.conv.weight, layers.6.conv.bias, layers.11.conv.weight" in said
    before, after = (weights(f"{run}/Darknet_checkpoint.pth.tar") for run in ("two", "work"))
    assert torch.equal(before["layers.2.conv.weight"], after["layers.2.conv.weight"])

    assert "two.cfg exists" in cli.refusal("export two.weights --weights work --overwrite")
    cli("export three.weights --weights work")
    again = runner.load_predictor(weights="three.weights")
    assert again.facts["classes"] == ["oval", "box", "triangle"]
    assert (again.settings["image_size"], again.settings["resize"]) == (96, "stretch")
    images = torch.rand(1, 3, 64, 64) * 255
    assert torch.equal(again(images), runner.load_predictor(weights="work")(images))


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("[net]")])
def test_a_checkpoint_carries_its_cfg(cli, change, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(Path("hub").absolute()))
    cli(small_darknet(), SHAPES, "--total_epochs 1")
    cli("export small.safetensors --weights work")
    assert str(Path.cwd()).encode() not in Path("small.safetensors").read_bytes()
    change(Path("small.cfg"))
    cli("--resume work --total_epochs 2")
    assert result()["step"] == 4
    assert len(runner.load_model("small.safetensors").layers) == 13


def test_pooling_pads_right_and_below_with_minus_infinity():
    values = -torch.tensor([[[[1.0, 2], [3, 4]]]])
    assert torch.equal(MaxPool(2, 1)(values), values)
    assert torch.equal(MaxPool(3, 1)(values), -torch.ones(1, 1, 2, 2))


def test_a_route_takes_one_group_of_each_layer():
    first, second = torch.arange(4.0).view(1, 4, 1, 1), torch.arange(4.0, 6).view(1, 2, 1, 1)
    assert Route(2, 1)(first, second).flatten().tolist() == [2, 3, 5]


def test_activations():
    found = {name: float(build()(torch.tensor(-1.0))) for name, build in ACTIVATIONS.items()}
    expected = {"linear": -1, "leaky": -0.1, "relu": 0, "mish": -0.3034, "swish": -0.2689}
    assert found == pytest.approx(expected | {"logistic": 0.2689}, abs=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[dropout]", "[reorg]", "line 22: the section [reorg] is unknown"),
        ("filters=4", "filters=four", "line 5: [convolutional] needs filters, in integers"),
        ("filters=4", "filters 4", "line 5: expected [section] or key=value"),
        ("=mish", "=gelu", "line 21: the activation 'gelu' is unknown"),
        ("groups=2\nbatch", "groups=3\nbatch", "line 19: 3 groups do not divide"),
        ("from=-2", "from=0", "line 25: that layer differs"),
        ("layers=5", "layers=9", "line 37: [route] needs layers"),
        ("layers=-1,4", "layers=-1,5", "line 40: these layers differ in size"),
        (
            "classes=2\n[route]",
            "classes=3\n[route]",
            "line 32: 1 anchors and 3 classes need filters=8",
        ),
        ("mask=1", "mask=2", "line 33: [yolo] needs mask"),
        ("scale_x_y=1.2", "new_coords=1", "line 50: new_coords=1 is not supported"),
        (
            "filters=4\nsize=3",
            "filters=1000000\nsize=255",
            "over the limit of 1,000,000,000 weights",
        ),
        ("[net]\n", "", "line 1: expected [net]"),
    ],
)
def test_a_cfg_error_names_its_line(cli, old, new, cause):
    line = cli.refusal(small_darknet(text=CFG.replace(old, new)), SHAPES)
    assert line.startswith("runner: --model_cfg: small.cfg: ") and cause in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_cfg_in_any_encoding_spacing_and_case(encoding):
    text = "# café\n\n" + CFG.replace("=", " = ").replace("\n", " ; why\r\n").replace(
        "[yolo]", " [YOLO]"
    )
    Path("saved.cfg").write_bytes(text.encode(encoding))
    assert format_cfg(Darknet(Path("saved.cfg")).sections) == format_cfg(parse_cfg(CFG))


@given(st.integers(0, len(CFG.splitlines()) - 1), st.text("-0123456789,.e=[] nai", max_size=6))
def test_a_changed_line_is_refused_or_runs(index, text):
    lines = CFG.splitlines()
    lines[index] = f"{lines[index].partition('=')[0]}={text}" if text else ""
    try:
        layout = build_specs(parse_cfg("\n".join(lines)))
    except runner.UserError:
        return
    if max(layer.channels for layer in layout) < 100:
        small_darknet(text="\n".join(lines))
        with torch.device("meta"):
            assert Darknet(Path("small.cfg"))(torch.zeros(2, 3, 1024, 1024))


def test_class_names_are_read_from_beside_the_cfg(capsys):
    write_weights()
    Path("broken.names").mkdir()
    Path("obj.names").write_text("helmet\nvest\n")
    assert runner.load_predictor(weights="small.weights").facts["classes"] == ["helmet", "vest"]
    assert "obj.names is assumed to name the classes" in capsys.readouterr().err
    Path("small.names").write_text("cat\ndog\n")
    assert runner.load_predictor(weights="small.weights").facts["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(("line", "resize"), [("", "stretch"), ("letter_box=1\n", "letterbox")])
def test_a_cfg_stretches_unless_it_says_otherwise(line, resize):
    Path("a.cfg").write_text(CFG.replace("[net]\n", f"[net]\n{line}"))
    assert Darknet.task_defaults({"cfg": Path("a.cfg")})["resize"] == resize
    assert {model.task_defaults({})["resize"] for model in (YOLOv3, YOLOv3Tiny)} == {"letterbox"}
