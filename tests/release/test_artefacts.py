"""Files that release f26cb28 wrote still open, and its stopped jobs reach what it reached.

make_artefacts.py says how they were made. Never write them again to make a test pass.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open

import runner
from release import make_artefacts as jobs
from runner_flow.formats import read_flow
from support import logged, result, weights

HERE = Path(__file__).parent
STOPPED, FINISHED = HERE / "f26cb28" / "stopped", HERE / "f26cb28" / "finished"
#: These differ between machines, or between two starts of a run. They only have to be there.
VARYING = {"load", "checksum", "validation_data"}
#: Endings of keys that torch's own optimizers and schedulers write, which an older torch may lack.
OF_NEWER_TORCH = ("decoupled_weight_decay", "_is_initial") if torch.__version__ < "2.13" else ()
#: Flags that are now stored under a new name. Their values are still compared.
RENAMED_FLAGS = {
    "centre_share": "crop_pct",
    "least_area": "min_area",
    "least_score": "score_threshold",
    "most_detections": "max_detections",
    "no_pictures": "no_images",
    "scheduler_final_share": "scheduler_final_fraction",
    "scheduler_first_momentum": "scheduler_warmup_momentum",
    "scheduler_highest_momentum": "scheduler_max_momentum",
    "scheduler_lowest_momentum": "scheduler_min_momentum",
    "shown_score": "display_threshold",
    "strategy_spare": "strategy_exclude",
}


@pytest.fixture(autouse=True)
def stopped_jobs(isolated, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    shutil.copytree(STOPPED, ".", dirs_exist_ok=True)
    Path("plugins").mkdir()
    shutil.copy(HERE / "toy.py", "plugins")


def differences(released, current, where=""):
    """What `current` lacks of `released`, or has otherwise. It may have more keys."""
    if isinstance(released, dict) and isinstance(current, dict):
        renamed = {old: current[new] for old, new in RENAMED_FLAGS.items() if new in current}
        current = renamed | current
        gone = [key for key in released if key not in current]
        found = [f"{where}/{key} is gone" for key in gone if not str(key).endswith(OF_NEWER_TORCH)]
        for key in released.keys() & current.keys() - VARYING:
            found += differences(released[key], current[key], f"{where}/{key}")
        return found
    if isinstance(released, list | tuple) and len(released) == len(current):
        pairs = enumerate(zip(released, current, strict=True))
        return [fault for n, pair in pairs for fault in differences(*pair, f"{where}/{n}")]
    if isinstance(released, torch.Tensor):
        is_same = torch.allclose(released, current, rtol=1e-4, atol=1e-5)
    elif isinstance(released, float):
        is_same = current == pytest.approx(released, rel=1e-4, abs=1e-5)
    elif isinstance(released, str) and released.startswith("/tmp/runner-release/"):
        is_same = Path(released).suffix == Path(current).suffix
    else:
        is_same = released == current
    return [] if is_same else [f"{where} was {released!r:.100} and is {current!r:.100}"]


def checkpoint_of(folder):
    (path,) = Path(folder).glob("*_checkpoint.pth.tar")
    return torch.load(path, weights_only=True)


def assert_ends_as_released(run, folder=None):
    folder = folder or run
    assert differences(checkpoint_of(FINISHED / run), checkpoint_of(folder)) == []
    assert differences(result(FINISHED / run), result(folder)) == []
    assert differences(logged(FINISHED / run), logged(folder)) == []


@pytest.mark.parametrize("run", ["stages", "classify", "detect"])
def test_a_run_that_was_stopped_in_mid_epoch_resumes(cli, run):
    assert checkpoint_of(run)["training"]["progress"]["position"] > 0
    screen = cli(f"--resume {run}")
    before_training, _ = screen.out.split("Going on from step")
    assert screen.err == "" and " is now " not in before_training
    assert not Path(run, "previous").exists()
    assert_ends_as_released(run)


def test_a_run_that_stored_module_paths_resumes(cli):
    assert checkpoint_of("distil")["config"]["strategy"] == "runner_distill.adversarial.Adversarial"
    cli("--resume distil --teacher_weights exported.safetensors")
    assert_ends_as_released("distil")


def test_a_config_repeats_its_run(cli):
    cli("--config stages/config.yaml --save again")
    assert_ends_as_released("stages", "again")
    configs = [yaml.safe_load(Path(f, "config.yaml").read_text()) for f in ("stages", "again")]
    assert differences(*configs) == []


def test_a_run_writes_the_same_files_and_tensorboard_tags(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def files(folder):
        return {path.name for path in Path(folder).iterdir()}

    def tags(folder):
        listed = EventAccumulator(str(folder)).Reload().Tags()
        return {(kind, tag) for kind in ("scalars", "images", "tensors") for tag in listed[kind]}

    cli("--config stages/config.yaml --save again")
    assert files("stages") <= files("again")
    for phase in ("train", "validation"):
        assert set() < tags(STOPPED / "stages" / phase) <= tags(Path("again", phase))


def test_a_half_finished_sweep_goes_on(cli):
    def table(folder):
        with Path(folder, "trials.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        return [{k: float(v) if v[:1].isdigit() else v for k, v in row.items()} for row in rows]

    def last_outcome(folder):
        entries = map(json.loads, Path(folder, "study.log").read_text().splitlines())
        notes = [value for entry in entries for value in entry.get("user_attr", {}).values()]
        return [note for note in notes if isinstance(note, dict) and "scores" in note][-1]

    screen = cli(jobs.SWEEP)
    assert "Going on after 1 finished trial" in screen.out
    assert "Going on from step 3" in Path("sweep/trial-002/log.txt").read_text()
    assert differences(table(FINISHED / "sweep"), table("sweep")) == []
    assert differences(last_outcome(FINISHED / "sweep"), last_outcome("sweep")) == []


def test_a_stopped_flow_job_goes_on(cli):
    done_before = Path("flow/flow/0.flo").stat().st_mtime_ns
    cli(jobs.FLOW)
    assert Path("flow/flow/0.flo").stat().st_mtime_ns == done_before
    files = [path.relative_to(FINISHED) for path in FINISHED.glob("flow/*/*.flo")]
    assert len(files) == 8
    for file in files:
        np.testing.assert_allclose(read_flow(file), read_flow(FINISHED / file), atol=1e-5)
    indexes = [json.loads((root / "flow/index.json").read_text()) for root in (FINISHED, Path())]
    assert differences(*indexes) == []


def test_exported_weights_load_and_export_alike(cli):
    def metadata(path):
        with safe_open(path, "pt") as file:
            return {k: json.loads(v) for k, v in file.metadata().items() if v.startswith("{")}

    loaded = runner.load_model("exported.safetensors").state_dict()
    with safe_open("exported.safetensors", "pt") as file:
        assert all(torch.equal(tensor, file.get_tensor(name)) for name, tensor in loaded.items())
    cli("export again.safetensors --weights exported.safetensors")
    assert metadata("exported.safetensors")
    assert differences(metadata("exported.safetensors"), metadata("again.safetensors")) == []


def test_a_mask_prunes_and_is_written_alike(cli):
    data = "--training_dataset ToyPairs --skip_validation --crop_size 16 16 -nw 0 --total_steps 1"
    cli(f"--weights exported.safetensors {data} --strategy Prune --strategy_mask mask.pth")
    pruned = weights("work/ToyFlow_checkpoint.pth.tar")
    for name, kept in weights("mask.pth").items():
        assert torch.equal(pruned[name] != 0, kept)
    cli("mask again.pth --weights exported.safetensors --sparsity 0.5")
    assert differences(torch.load("mask.pth"), torch.load("again.pth")) == []


def test_a_plugins_hooks_are_all_still_called(cli):
    cli(jobs.HOOKS)
    called = set(Path("hooks.txt").read_text().split())
    assert called >= set((FINISHED / "hooks.txt").read_text().split())
    assert differences(logged(FINISHED / "hooked"), logged("hooked")) == []
