"""The TensorBoard events that a run writes."""

import re
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from tensorboardX import summary

from runner.callbacks.tensorboard import _histogram
from support import LATEST, QUICK, logged, result


def events(folder):
    return EventAccumulator(folder).Reload()


def test_tags_match_flownet2_pytorch(cli):
    cli(QUICK)
    train, validation = events("work/train"), events("work/validation")
    # tensorboardX writes a space as an underscore.
    averages = {f"average_batch_{label}" for label in ("L1", "EPE", "lr", "load")}
    released = {*averages, "batch_logs_per_second", "seconds_per_epoch"}
    assert set(train.Tags()["scalars"]) == {*released, "grad_norm", "samples_per_second"}
    assert set(train.Tags()["histograms"]) == {"L1", "EPE", "lr", "load"}
    curve = {point.step: point.value for point in train.Scalars("average_batch_L1")}
    assert curve == pytest.approx({row["step"]: row["L1"] for row in logged(phase="training")})
    (score,) = validation.Scalars("average_batch_EPE")
    assert score.value == pytest.approx(result()["metrics"]["EPE"])


def test_images_config_and_hparams_are_logged(cli):
    cli(QUICK)
    train, validation = events("work/train"), events("work/validation")
    names = ("frame", "prediction", "truth", "error")
    expected = {f"validation_sample_{number}/{name}" for number in range(3) for name in names}
    assert set(validation.Tags()["images"]) == expected
    (image,) = train.Images("training_sample_0/truth")
    assert (image.height, image.width) == (16, 24)
    (text,) = train.Tensors("config/text_summary")
    assert b"\n    model: TinyFlow\n" in text.tensor_proto.string_val[0]
    session = validation.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(session).hparams
    assert (hparams["model"].string_value, hparams["batch_size"].number_value) == ("TinyFlow", 2)


def test_steps_repeated_after_a_resume_are_logged_once(cli):
    cli(QUICK)
    shutil.copy(f"work/{LATEST}", "epoch1.pth")
    cli("--resume work --total_epochs 2")
    shutil.move("epoch1.pth", f"work/{LATEST}")  # as if killed before the second was saved
    cli("--resume work --total_epochs 3")
    train = plugin_event_accumulator.EventAccumulator("work/train", {"tensors": 0}).Reload()
    assert [point.step for point in train.Tensors("average_batch_L1")] == list(range(1, 10))
    assert [row["step"] for row in logged(phase="training")] == list(range(1, 10))


@pytest.mark.parametrize("column", [[0.0], [-3.0], [1e20] * 3, [*np.sin(np.arange(99.0) ** 2)]])
def test_histograms_match_those_of_tensorboardx(column):
    ours = _histogram("a label", column).value[0]
    expected = summary.histogram("a label", np.array(column), [*ours.histo.bucket_limit]).value[0]
    assert ours.tag == expected.tag and sum(ours.histo.bucket) == len(column)
    assert [*filter(None, ours.histo.bucket)] == [*filter(None, expected.histo.bucket)]
    for name in ("min", "max", "num", "sum", "sum_squares"):
        assert getattr(ours.histo, name) == pytest.approx(getattr(expected.histo, name))


def test_the_layout_groups_losses_scores_and_speed(cli):
    cli(QUICK)
    for folder, scores in (("train", ["EPE"]), ("validation", ["EPE", "zero_flow_EPE"])):
        log = events(f"work/{folder}")
        (stored,) = log.Tensors("custom_scalars__config__")
        groups = Layout.FromString(stored.tensor_proto.string_val[0]).category
        titles = {group.title: [chart.title for chart in group.chart] for group in groups}
        assert list(titles) == ["Losses", "Scores", "Speed"]
        assert (titles["Losses"], titles["Scores"]) == (["L1"], scores)
        for chart in (chart for group in groups for chart in group.chart):
            assert (
                len([*filter(re.compile(chart.multiline.tag[0]).match, log.Tags()["scalars"])]) == 1
            )


@pytest.mark.parametrize("flags", ["--resume work", "--weights work --save work/evaluation"])
def test_an_evaluation_is_logged_at_the_step_of_its_weights(cli, flags):
    cli(QUICK)
    cli("--evaluate --validation_n_batches 1 -b 1 -nw 0", flags)
    (point,) = events("work/evaluation/validation").Scalars("average_batch_EPE")
    assert point.step == result("work/evaluation")["step"] == 3
