import csv
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2 as hparams
from tensorboard.plugins.hparams import backend_context, get_experiment, list_session_groups

import runner
from runner.checkpoint import upload
from support import QUICK, logged, result, start

GRID = "--vary model_x=1,2 --vary model_y=0.2,1.2"


def table(folder="work/sweep"):
    with Path(folder, "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def column(name, folder="work/sweep"):
    return [row[name] for row in table(folder)]


def steps():
    """Count the training steps of each (x, y), over all processes."""
    lines = Path("steps.txt").read_text().splitlines() if Path("steps.txt").exists() else []
    return Counter(tuple(map(float, line.split()[:2])) for line in lines)


def with_checkpoints(folder="work/sweep"):
    return sorted({path.parent.name for path in Path(folder).glob("*/*.pth.tar")})


def wait_until(condition, *processes):
    deadline = time.monotonic() + 120
    while not condition():
        assert all(process.poll() is None for process in processes) and time.monotonic() < deadline
        time.sleep(0.01)


def hparams_tab(folder):
    """Return what TensorBoard shows: the differing flags, and each run's settings and scores."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(folder).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, folder)
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    asking = RequestContext(), backend, ""
    columns = get_experiment.Handler(*asking, hparams.GetExperimentRequest()).run().hparam_infos
    wish = hparams.ListSessionGroupsRequest(allowed_statuses=range(4), slice_size=99)
    groups = list_session_groups.Handler(*asking, wish).run().session_groups
    scores = [{m.name.tag: m.value for m in group.metric_values} for group in groups]
    return {c.name for c in columns if c.differs}, [g.hparams for g in groups], scores


@pytest.mark.draws
def test_a_grid_with_a_trial_that_fails(cli, bowl):
    Path("fail-1.0-1.2").touch()
    screen = cli("sweep", bowl, GRID)
    assert "Trials: 3 done, 1 failed" in screen.out
    assert "trial-003 has the lowest MAE, 1.0000: model_x 2.0, model_y 0.2" in screen.out
    assert column("trial") == ["3", "4", "1", "2"]
    assert [float(score) for score in column("MAE")[:3]] == [1, 2, 4]
    assert column("cause")[3].startswith("ZeroDivisionError: made to fail (bowl.py, line")
    assert "Traceback" in Path("work/sweep/trial-002/output.txt").read_text()
    assert len({line.split()[2] for line in Path("steps.txt").read_text().splitlines()}) == 4
    assert len(Path("notes.txt").read_text().splitlines()) == 4
    assert with_checkpoints() == ["trial-003"]
    for name in ("scores.png", "curves.png"):
        assert len(Image.open(f"work/sweep/{name}").getcolors(10**6)) > 50

    differing, settings, scores = hparams_tab("work/sweep")
    assert differing == {"model_x", "model_y"}
    shown = {
        (s["model_x"].number_value, m["average_batch_MAE"])
        for s, m in zip(settings, scores, strict=True)
    }
    assert shown == {(1, 4), (2, 1), (2, 2)}
    cli("--config work/sweep/best.yaml")
    assert result("work/best")["metrics"]["MAE"] == 1
    assert "Its checkpoints are in work/sweep/trial-003" in screen.out
    assert "see work/sweep/trial-003" in cli.refusal(bowl, "--weights work/sweep")
    assert "it holds a sweep" in cli.refusal(bowl, "--save work/sweep")
    assert "of `runner sweep`" in cli.refusal(bowl, GRID)


def test_the_same_command_runs_only_what_is_left(cli, bowl):
    Path("fail-1.0-1.2").touch()
    cli("sweep", bowl, GRID, "--trials 2")
    cli("sweep", bowl, "--vary model_y=0.20,12e-1 --vary model_x=1..2:2 --resume -nw 1")
    assert [*steps().values()] == [1] * 4
    Path("fail-1.0-1.2").unlink()
    cli("sweep", bowl, "--vary model_x=1,2,3 --vary model_y=1.2 --retry")
    assert steps() == {(1, 0.2): 1, (1, 1.2): 2, (2, 0.2): 1, (2, 1.2): 1, (3, 1.2): 1}
    assert column("state") == ["done"] * 5
    line = cli.refusal("sweep", bowl, GRID, "--total_epochs 2")
    assert "--total_epochs is 1, and here it is 2; name another --save" in line
    assert "that varies model_x, model_y" in cli.refusal("sweep", bowl, "--vary seed=1,2")


def test_failure_causes_are_recorded_and_a_fixed_command_starts_over(cli, bowl):
    screen = cli.attempt("sweep", bowl, "--vary model_failure=refusal,exit,signal --parallel 3")
    assert screen.status == 1 and "every trial has failed" in screen.err
    assert column("cause") == [
        "'=1+1 is refused",
        "its process ended early, with status 7",
        "its process was ended by signal 9, perhaps because memory ran out",
    ]
    cli("sweep", bowl, "--vary model_x=2")
    assert [*map(float, column("MAE"))] == [pytest.approx(1.64)]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_killed_sweep_resumes(cli, bowl, how):
    command, hold = f"sweep {bowl} {GRID} --total_epochs 3", Path("hold-2.0-0.2")
    hold.touch()
    process = start(command)
    wait_until(lambda: (2, 0.2) in steps(), process)
    process.send_signal(how)
    time.sleep(1.2 if how == signal.SIGTERM else 0.2)  # for it to reach the trial
    hold.unlink()
    assert process.wait(60) == (143 if how == signal.SIGTERM else -9)
    process.stderr.close()
    assert "Trial 3 of 4, again" in cli(command).out
    assert column("state") == ["done"] * 4 and [*steps().values()] == [3] * 4
    assert [row["step"] for row in logged("work/sweep/trial-003", "training")] == [1, 2, 3]


@pytest.mark.slow
def test_two_processes_share_one_storage(cli, bowl):
    command = f"sweep {bowl} --vary model_x=1..8:8 --storage shared.log --save"
    holds = [Path(f"hold-{x}.0-1.0") for x in (1, 2)]
    for hold in holds:
        hold.touch()
    processes = [start(f"{command} {name}", stdout=subprocess.PIPE) for name in "ab"]
    wait_until(lambda: len(steps()) == 2, *processes)
    for hold in holds:
        hold.unlink()
    for process in processes:
        assert process.communicate(timeout=120)[1] == "" and process.returncode == 0
    assert steps() == {(x, 1): 1 for x in range(1, 9)}
    assert all(any(Path(name).glob("trial-*")) for name in "ab")
    cli(command, "a"), cli(command, "b")
    assert table("a") == table("b") and column("state", "a") == ["done"] * 8
    assert with_checkpoints("a") + with_checkpoints("b") == ["trial-003"]


def test_a_trial_below_the_median_is_pruned(cli, bowl):
    cli(
        "sweep",
        bowl,
        "--vary model_x=4,5,6,3,9 --total_epochs 3 --prune 2 --metrics Height --keep 2",
    )
    assert [*steps().values()] == [3, 3, 3, 2, 3]
    assert (
        column("model_x") == ["9.0", "6.0", "5.0", "4.0", "3.0"] and column("state")[4] == "pruned"
    )
    assert with_checkpoints() == ["trial-003", "trial-005"]


def test_classes_seeds_and_config_files_vary_and_the_loss_can_rank(cli, bowl):
    Path("near.yaml").write_text("model: Flat\nmodel_depth: 4")
    Path("far.yaml").write_text("model: Flat\nmodel_depth: 6")
    flags = bowl.replace("--model Bowl", "").replace("--metrics MAE", "")
    screen = cli(
        "sweep", flags, "--vary config=far.yaml,near.yaml seed=1..2 --parallel 2 --keep all"
    )
    lines = screen.out.split("Over seeds\n")[1].splitlines()
    assert [line.split()[4:] for line in lines[1:3]] == [
        ["near.yaml", "2", "1", "2", "1.0000", "±", "0"],
        ["far.yaml", "2", "1", "2", "81.0000", "±", "0"],
    ]
    assert len(with_checkpoints()) == 4
    Path("far.yaml").write_text("model: Flat\nmodel_depth: 7")
    line = cli.refusal("sweep", flags, "--vary config=far.yaml,near.yaml seed=1..3")
    assert "had a far.yaml in which --model_depth is 6, and here it is 7" in line


def test_warnings_of_overridden_settings_and_missing_seeds(cli, bowl):
    Path("a.yaml").write_text("model_x: 4\nstages: [{epochs: 1, optimizer_lr: 1}]")
    Path("b.yaml").write_text("model_x: 5")
    varied = "--vary config=a.yaml,b.yaml optimizer_lr=0.1 seed=1..30"
    said = cli("sweep", bowl, varied, "--model_x 2 --trials 2 --prune").err
    assert "files differ in model_x, but the command line wins" in said
    assert "varied optimizer_lr holds in every stage" in said and "nothing to act on" in said
    Path("fail-2.0-1.0").touch()
    screen = cli("sweep", bowl, varied, "--model_x 2 --trials 3")
    assert column("seed") == ["1", "2", "3"]
    assert "leave out the seeds of trial-003 (failed)" in screen.err


def test_a_sweep_whose_folder_is_deleted_resumes_from_its_upload(cli, bowl):
    command = f"sweep {bowl} --upload file://{Path('copy').absolute()} --vary"
    cli(command, "model_x=3,1")
    shutil.rmtree("work")
    assert "name another --upload" in cli.refusal(command, "model_y=1,2")
    screen = cli(command, "model_x=3,1,2")
    assert [*steps().values()] == [1] * 3 and table("copy") == table()
    assert f"Its run is at file://{Path('copy/trial-001').absolute()}" in screen.out
    cli("sweep", bowl, "--vary model_x=5 --save other")
    assert "holds another sweep" in cli.refusal(command, "model_x=5 --save other")


def test_evolution_on_a_flow_model_and_then_its_evaluation(cli, bowl):
    cli("sweep", QUICK, "-nw 1 --sampler evolve --trials 3 --vary optimizer_lr=1e-4..0.1:log")
    assert len({*column("optimizer_lr")}) == len({*column("EPE")}) == 3
    (best,) = with_checkpoints()
    varied = "--vary validation_dataset_length=2,3 --save scored -nw 0"
    screen = cli("sweep --evaluate --resume", f"work/sweep/{best}", varied)
    assert "scored on different data" in screen.err
    scores = dict(zip(column("trial", "scored"), column("EPE", "scored"), strict=True))
    assert float(scores["2"]) == pytest.approx(float(column("EPE")[0]))


def test_a_trial_resumes_from_its_upload_on_another_machine(cli, bowl):
    copy, hold = Path("copy").absolute(), Path("hold-2.0-1.0")
    command = (
        f"sweep {bowl} --vary model_x=1,2 --total_epochs 2 --storage a.log --upload file://{copy}"
    )
    hold.touch()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stop_the_trial, hold)
        assert "1 unfinished" in cli(command, "--save here").out
    assert with_checkpoints(copy) == ["trial-001", "trial-002"]
    shutil.rmtree("here/trial-002")
    cli(command, "--save here")
    assert steps() == {(1, 1): 2, (2, 1): 2}
    assert with_checkpoints(copy) == ["trial-002"] and table(copy) == table("here")


def test_an_upload_loses_the_old_best_only_once_it_has_the_new(cli, bowl, monkeypatch):
    monkeypatch.setattr(upload, "_FINAL_RETRY_SECONDS", [0])
    command = f"sweep {bowl} --upload file://{Path('copy').absolute()} --vary model_x=1,2"
    Path("copy").mkdir(), Path("copy/trial-002").touch()
    assert "trial-002 is incomplete" in cli(command).err
    assert with_checkpoints("copy") == ["trial-001"]
    Path("copy/trial-002").unlink()
    cli(command)
    assert with_checkpoints("copy") == ["trial-002"]
    shutil.rmtree("work")
    cli(f"{command},3")
    assert with_checkpoints("copy") == ["trial-003"]


def test_a_sweep_never_uses_the_trials_of_another(cli, bowl):
    command = f"sweep {bowl} --upload file://{Path('copy').absolute()} --storage a.log --study"
    cli(command, "a --save a --vary model_x=1")
    assert "trials of another sweep" in cli.refusal(command, "b --save a --vary model_x=5")
    Path("unbuildable").touch()
    assert cli.attempt(command, "b --save b --vary model_x=5").status == 1
    Path("unbuildable").unlink()
    cli(command, "b --save b --vary model_x=5 --retry")
    assert [*map(float, column("MAE", "b"))] == [pytest.approx(4.64)]


def test_retention_spares_kept_extended_and_failed_trials(cli, bowl):
    command = f"sweep {bowl} --total_epochs 2 --vary model_x=1,2,3,4"
    Path("fail-4.0-1.0-later").touch()
    cli(command, "--keep all"), cli(command)
    assert len(with_checkpoints()) == 4
    cli("--resume work/sweep/trial-001 --total_epochs 3")
    cli(command, "--keep 1")
    assert with_checkpoints() == ["trial-001", "trial-003", "trial-004"]
    Path("fail-4.0-1.0-later").unlink()
    cli(command, "--retry")
    assert steps()[4, 1] == 3 and with_checkpoints() == ["trial-001", "trial-003"]


def stop_the_trial(hold):
    wait_until(lambda: (2, 1) in steps())
    os.kill(int(Path("steps.txt").read_text().split()[-1]), signal.SIGTERM)
    hold.unlink()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "say what to vary"),
        ("--vary model_xx=1,2", "--vary model_xx: no such flag; did you mean --model_x?"),
        ("--vary model_x=1,two", "--vary model_x: expected a number; got two"),
        ("--vary batch_size=0..4", "--vary batch_size: expected a whole number, at least 1"),
        ("--vary model_width=1.5..4", "--vary model_width: expected a whole number"),
        ("--vary model_failure=1..4", "a range needs a flag that takes one number"),
        ("--vary model=Bowl,Bowel", "did you mean Bowl?"),
        ("--vary model=Bowl,Flat --model_z 1", "--model_z: no such flag"),
        ("--vary fp16=no,yes --vary amp=none,bf16", "(in a trial with fp16 true, amp bf16)"),
        ("--vary model_x=1 model_x=2", "varied twice"),
        ("--vary save=a,b", "cannot differ"),
        ("--vary model_x=0..1 --sampler grid", "a number of points"),
        ("--vary model_x=0..1:999 model_y=0..1:999", "over the limit of 100,000 trials"),
        ("--vary metrics=MAE,Height", "the highest Height and the lowest MAE"),
        ("--vary seed=1,2 --validation_dataset none", "a sweep needs scores"),
        ("--vary seed=1,2 --validation_dataset_length 0", "the dataset is empty"),
        ("--vary seed=1,2 --trails 3", "did you mean --trials?"),
        ("--vary seed=1,2 --trial_gpus 99", "are available"),
        ("--vary seed=1,2 --upload nothing://a", "Protocol not known"),
    ],
)
def test_bad_flags_are_refused_before_the_first_trial(cli, bowl, flags, cause):
    assert cause in cli.refusal("sweep", bowl, flags)
    assert not Path("work").exists()


@pytest.mark.parametrize("name", ["sweep", "compare"])
def test_a_plugin_s_command_of_the_same_name_wins(cli, name):
    runner.register(lambda: print("mine"), kind="command", name=name)
    notice, output = cli(name).out.splitlines()
    assert output == "mine" and "not the built-in" in notice


def test_completion(cli):
    assert cli("completion --line", Path("runner sweep --sampler e")).out == "evolve\n"
    assert (
        cli("completion --line", Path("runner sweep --vary optimizer_l")).out == "optimizer_lr=\n"
    )
    assert cli("completion --line", Path("runner compare a --ma")).out == "--markdown\n"


@pytest.mark.gpu
def test_trials_run_on_gpus(cli, bowl):
    cli("sweep", QUICK, "--vary seed=1..2 --parallel 2")
    assert column("state") == ["done"] * 2
    assert "devices: [0]" in Path("work/sweep/trial-001/config.yaml").read_text()


def test_an_old_copy_of_a_run_does_not_displace_its_upload(cli, bowl):
    url = f"file://{Path('copy').absolute()}"
    cli(bowl, "--save a --upload", url)
    cli("--save b --total_epochs 3 --resume", url, "--upload", url)
    for flags in ("--evaluate", "--total_epochs 2"):
        assert "has continued there" in cli.refusal("--resume a", flags, "--upload", url)
    assert result("copy")["epoch"] == 3


def test_a_sweep_with_nothing_to_train_on_is_refused(cli):
    flags = "--model TinyFlow --total_steps 20 --validation_dataset SyntheticFlow"
    data = "--validation_dataset_length 1 --validation_dataset_size 24 32 -nw 0"
    assert "no training data" in cli.refusal("sweep", flags, data, "--vary optimizer_lr=0.1,0.2")


def test_each_warning_of_the_trials_is_shown_once(cli, bowl):
    screen = cli("sweep", bowl, "--model_failure warning --vary model_x=1,2")
    assert screen.err.count("the bowl is cracked") == 1


def test_a_sweep_resumes_under_either_name_of_a_renamed_flag(cli, bowl):
    command = f"sweep {bowl} --scheduler BiasWarmup"
    old = "--scheduler_first_momentum 0.5 --vary scheduler_final_share=0.1"
    new = "--scheduler_warmup_momentum 0.5 --vary scheduler_final_fraction=0.1"
    cli(command, old)
    # An earlier release also stored the fixed flag under its old name.
    journal = Path("work/sweep/study.log")
    journal.write_text(journal.read_text().replace("warmup_momentum", "first_momentum"))
    cli(command, f"{new},0.2")
    assert column("scheduler_final_fraction") == ["0.1", "0.2"]
    cli(command, f"{old},0.2,0.3")
    assert column("scheduler_final_share") == ["0.1", "0.2", "0.3"] and steps() == {(1, 1): 3}
    assert "scheduler_final_fraction: 0.3" in Path("work/sweep/trial-003/config.yaml").read_text()
    line = cli.refusal(command, new.replace("0.5", "0.6"))
    assert "--scheduler_warmup_momentum is 0.5, and here it is 0.6" in line
    assert "varied twice" in cli.refusal(command, old, "scheduler_final_fraction=0.2")
