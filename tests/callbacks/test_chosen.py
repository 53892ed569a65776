"""How long the user's callbacks live, and what they are told."""

from pathlib import Path

import pytest

from support import QUICK

STAGES = "stages: [{steps: 1}, {steps: 1, model_levels: 1}, {steps: 1%s}]"


@pytest.fixture
def events(register):
    events = []

    class Diary:
        def __init__(self, mark: str = "a"):
            self.mark, self.steps = mark, 0
            events.append(f"built {mark}")

        def run_started(self, run):
            self.run = run
            events.append(f"started {self.mark} at {run.step}")

        def stage_started(self, run):
            events.append(f"stage {run.stage}")

        def weights_updated(self, weights):
            self.steps += 1
            assert weights.keys() == self.run.model.state_dict().keys()
            assert all(each.numel() for each in self.run.model.parameters())

        def close(self):
            events.append(f"closed {self.mark} after {self.steps}")

    register("callback", Diary)
    return events


def test_one_object_serves_all_stages(cli, events):
    Path("run.yaml").write_text(STAGES % "")
    cli(QUICK, "--total_epochs 9 --config run.yaml --callback Diary")
    stages = ["stage 1", "stage 2", "stage 3"]
    assert events == ["built a", "started a at 0", *stages, "closed a after 3"]


def test_a_stage_that_changes_its_flags_gets_another(cli, events):
    Path("run.yaml").write_text("callback: Diary\n" + STAGES % ", callback_mark: b")
    cli(QUICK, "--total_epochs 9 --config run.yaml")
    assert events[:3] == ["built a", "built b", "started a at 0"]
    assert events[5:] == ["closed a after 2", "started b at 2", "stage 3", "closed b after 1"]


def test_it_is_closed_when_the_set_up_fails(cli, events):
    cli.refusal(QUICK, "--callback Diary --optimizer_lr -1")
    assert events == ["built a", "closed a after 0"]


def test_it_is_told_about_the_run_and_gets_the_previews(cli, register):
    runs, images = [], set()

    class Curious:
        def run_started(self, run):
            runs.append(run)

        def image_logged(self, phase, step, name, image):
            images.add((phase, step, name, image.shape))

    register("callback", Curious)
    cli(QUICK, "--callback Curious --save out")
    cli("--resume out --total_epochs 2")
    first, second = runs
    assert (first.folder, first.rank, first.config["batch_size"]) == (Path("out"), 0, 2)
    assert (type(first.model).__name__, first.phases) == ("TinyFlow", ("training", "validation"))
    assert (first.is_resumed, first.first_new_step("training")) == (False, 0)
    assert (second.is_resumed, second.first_new_step("training")) == (True, 4)
    assert ("training", 1, "training sample 0/truth", (16, 24, 3)) in images
    assert ("validation", 6, "validation sample 2/error", (24, 32, 3)) in images


def test_mistakes_in_its_methods_are_pointed_out_at_the_start(cli, register):
    class Careless:
        def __init__(self):
            self.run_started = 0.0  # an attribute, and no event

        def epoch_finish(self, epoch, seconds): ...

        def scored(self): ...

    register("callback", Careless)
    err = cli(QUICK, "--callback Careless --skip_validation").err
    assert "did you mean epoch_finished?" in err and "must define scored(self, result)" in err
