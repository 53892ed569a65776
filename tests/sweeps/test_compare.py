import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from support import QUICK, make_sintel, result, write_frame


def rows(path="a.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def edit_result(folder, change):
    Path(folder, "result.json").write_text(json.dumps(change(result(folder))))


def test_table_shows_differing_flags_and_mean_and_std_over_seeds(cli, bowl):
    for seed, score in ((1, 1.0), (2, 2.0), (10, 6.0)):
        cli(bowl, f"--seed {seed} --save work/s{seed} --log_frequency {seed}")
        edit_result(f"work/s{seed}", lambda r, s=score: r | {"best": None, "metrics": {"MAE": s}})
    cli(bowl, "--model_x -2 --model_y 0.2 --optimizer SGD --optimizer_momentum 0.9 --save work/z")
    cli("--evaluate --save work/z")
    screen = cli("compare work work/z --csv a.csv --markdown a.md")
    assert [line.split() for line in screen.out.splitlines()[:3]] == [
        ["run", "model_x", "model_y", "optimizer", "runs", "seeds", "MAE"],
        [
            "s1",
            "and",
            "2",
            "more",
            "1.0",
            "1.0",
            "Adam",
            "3",
            "1",
            "2",
            "10",
            "3.0000",
            "±",
            "2.6458",
        ],
        ["z", "-2.0", "0.2", "SGD", "1", "1", "25.0000"],
    ]
    assert not screen.err
    first, second = rows()
    assert float(first["MAE sd"]) == pytest.approx(7**0.5) and second["model_x"] == "-2.0"
    assert "| z | -2.0 | 0.2 | SGD | 1 | 1 | 25.0000 |\n" in Path("a.md").read_text()
    colours = {colour[:3] for _, colour in Image.open("compare.png").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours and (44, 160, 44) not in colours


@pytest.mark.parametrize(("metric", "order"), [("MAE", "bac"), ("Height", "cab")])
def test_the_best_come_first_and_a_seed_counted_twice_is_named(cli, bowl, metric, order):
    for name, x in zip("abc", (5, 4, 6), strict=True):
        cli(bowl, f"--model_x {x} --metrics {metric} --save work/{name}")
    shutil.copytree("work/c", "work/d")
    assert "c, d share a seed" in cli("compare work --csv a.csv --plot none").err
    assert "".join(row["run"][0] for row in rows()) == order


def test_the_best_validation_counts_unless_it_is_from_before_training(cli, towards_3_4):
    steps = "--validation_frequency 1 --total_epochs 2"
    cli(towards_3_4, steps, "--optimizer_lr 4 --save a")
    cli(towards_3_4, steps, "--optimizer_lr 30 --weights a --save b")
    edit_result("a", lambda r: r | {"metrics": {"EPE": 9.0}})
    assert result("b")["best"]["step"] == 0
    for flag, of_a in (("", result("a")["best"]["metrics"]["EPE"]), ("--last", 9)):
        cli("compare a b --csv a.csv --plot none", flag)
        scores = {row["run"]: float(row["EPE"]) for row in rows()}
        assert scores == {"a": of_a, "b": result("b")["metrics"]["EPE"]}


def test_different_validation_data_gives_a_warning(cli, towards_3_4):
    def said(*folders):
        return cli("compare", *folders, "--plot none").err

    scoring = "--evaluate --model Constant -nw 0 --validation_dataset_root"
    root = make_sintel("one")
    cli(scoring, root, "--save a"), cli(scoring, root, "--model_u 1 --save b")
    cli(scoring, root, "--validation_n_batches 1 -b 1 --save part")
    cli(scoring, shutil.copytree(root, "two"), "--save moved")
    write_frame("one/clean/alley/frame_0001.png", seed=99)
    cli(scoring, root, "--save edited")
    assert not said("a", "b")
    assert "different data: a on 3 samples of MpiSintelClean; part on 1 sample of" in said(
        "a", "part"
    )
    assert "in different places, though alike in size" in said("a", "moved")
    assert "first samples differ" in said("a", "edited")
    # An older result.json has no entry for the data.
    for folder in ("b", "part"):
        edit_result(folder, lambda r: {k: v for k, v in r.items() if k not in ("main", "data")})
    assert not said("a", "b") and "different data" in said("b", "part")


def test_stage_flags_and_step_counts_are_shown(cli, bowl):
    Path("c.yaml").write_text("stages: [{epochs: 1}, {epochs: 1, optimizer_lr: 0.5}]")
    cli(bowl, "--total_epochs 2 --config c.yaml --save a"), cli(bowl, "--total_epochs 2 --save b")
    shutil.copytree("b", "c")
    edit_result("c", lambda r: r | {"step": 1})
    screen = cli("compare a b c --plot none --csv a.csv")
    assert [(r["stage2.optimizer_lr"], r["steps"]) for r in rows()] == [
        ("0.5", "2"),
        ("", "1 to 2"),
    ]
    assert "b, c are averaged, but trained for different numbers of steps" in screen.err


def test_names_are_escaped_in_csv_and_markdown(cli, bowl):
    cli(bowl, "--save =a|$x^$"), cli(bowl, "--model_x 2 --save _<b>")
    cli("compare . --csv a.csv --markdown a.md --plot a.svg")
    assert sorted(row["run"] for row in rows()) == ["'=a|$x^$", "_<b>"]
    assert all(name in Path("a.md").read_text() for name in (r"| =a\|\$x^\$ |", r"| \_\<b\> |"))


def test_bad_input(cli):
    cli(QUICK, "--save work/a")
    shutil.copytree("work/a", "work/b")
    Path("work/b/result.json").write_text('{"metrics": ')
    Path("compare.png").write_text("mine")
    Path("empty").mkdir()
    screen = cli("compare work")
    assert "result.json: it is damaged, so that run is left out" in screen.err
    assert Path("compare.png").read_text() == "mine" and "some other image" in screen.err
    assert "it is damaged" in cli.refusal("compare work/b")
    assert "no such folder" in cli.refusal("compare work absent")
    assert "s3://bucket/a: copy the runs" in cli.refusal("compare s3://bucket/a")
    assert "holds no run" in cli.refusal("compare empty")
    assert "did you mean EPE?" in cli.refusal("compare work --scores epe")
    assert "ends in .csv" in cli.refusal("compare work --csv work/a/config.yaml")


def test_a_renamed_flag_is_the_same_setting_under_its_old_name(cli, bowl):
    stages = "[{epochs: 1}, {epochs: 1, scheduler_final_fraction: 0.5}]"
    Path("c.yaml").write_text(f"scheduler: WarmupCosine\nstages: {stages}")
    cli(bowl, "--total_epochs 2 --config c.yaml --save new")
    config = Path(shutil.copytree("new", "old"), "config.yaml")
    config.write_text(config.read_text().replace("final_fraction", "final_share"))
    cli("compare new old --csv a.csv --plot none")
    assert [*rows()[0]] == ["run", "runs", "seeds", "MAE", "MAE sd"]
    config.write_text(config.read_text().replace("final_share: 0.5", "final_share: 0.25"))
    cli("compare new old --csv a.csv --plot none")
    assert [row["stage2.scheduler_final_fraction"] for row in rows()] == ["0.5", "0.25"]
