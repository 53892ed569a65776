import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner_flow.formats import read_flow
from runner_flow.viz.errors import colour_epe
from support import (
    SMALL,
    Constant,
    make_chairs,
    make_kitti,
    make_sintel,
    make_spring,
    make_things,
    result,
    write_flo,
    write_frame,
    write_truth,
)

SCENES = [("alley_1", 3), ("cave_2", 2)]
SINTEL = "--validation_dataset MpiSintelClean --validation_dataset_root sintel -nw 0"


@pytest.fixture(autouse=True)
def constant(isolated, register):
    register("model", Constant)


def table(screen):
    return [" ".join(line.split()) for line in screen.out.splitlines()]


def test_the_report_has_a_table_a_row_per_pair_and_images_of_the_worst(cli):
    write_truth(make_sintel(scenes=SCENES) / "flow/alley_1/frame_0002.flo", vector=(0, 20))
    second = f"--validation_dataset2 Kitti2015 --validation_dataset2_root {make_kitti()}"
    rows = table(cli("--evaluate --model Constant --worst_pairs 2", SINTEL, second))
    assert "samples 3 of 1,041 2 of 200" in rows
    assert any(row.startswith("EPE_matched - 5.0000 ") for row in rows)
    assert result()["metrics"]["validation2/Fl"] == 100 and result()["partial"]
    with Path("work/validation-report/pairs.csv").open() as file:
        pairs = list(csv.DictReader(file))
    assert [(Path(row["frame1"]).stem[-1], float(row["EPE"])) for row in pairs] == [
        ("1", 5),
        ("2", 20),
        ("1", 5),
    ]
    assert pairs[0]["EPE_s40"] == "" and pairs[0]["valid_pixels"] == "600"
    images = sorted(Path("work/validation-report").glob("*.png"))
    assert [p.name for p in images] == ["worst-1-pair-000001.png", "worst-2-pair-000000.png"]
    area_of = {colour: count for count, colour in Image.open(images[0]).getcolors(10**6)}
    assert area_of[tuple(colour_epe(np.array(20.0)).tolist())] > 256 * 160  # the error map

    cli("--evaluate --model Constant --worst_pairs 0", SINTEL)
    assert {path.stem for path in Path("work").glob("*-report/*")} == {"pairs", "samples"}
    assert Path("work/previous/1/validation2-report/pairs.csv").exists()


def test_a_set_is_partial_only_if_some_of_it_is_left_out(cli):
    make_sintel()  # not Sintel's real scenes
    assert "partial" not in cli("--evaluate --model Constant", SINTEL).out.replace("_partial", "")
    assert not result()["partial"]
    screen = cli("--evaluate --model Constant -b 1 --validation_n_batches 2", SINTEL)
    assert "samples 2 of 3" in table(screen) and "MpiSintelClean is partial" in screen.out


@pytest.mark.parametrize(
    ("trained", "scored", "warns"),
    [
        ("MpiSintelFinal", "MpiSintelClean", True),
        ("MpiSintelFinal --training_dataset_split ptlflow", "MpiSintelClean", True),
        (
            "MpiSintelFinal --training_dataset_split ptlflow",
            "MpiSintel --validation_dataset_split ptlflow",
            False,
        ),
        ("FlyingChairs", "FlyingChairs", False),
        ("FlyingChairs", "FlyingChairs --validation_dataset_split all", True),
        ("FlyingChairs --training_dataset2 Kitti2015", "Kitti2015", True),
        ("FlyingChairs", "Kitti2015", False),
    ],
)
def test_scoring_on_data_that_was_trained_on_warns(cli, trained, scored, warns):
    (
        make_sintel("MPI-Sintel/flow/training", SCENES),
        make_chairs("FlyingChairs_release"),
        make_kitti(),
    )
    tiny = "--model Constant --crop_size 8 8 -nw 0 --total_epochs 1 --skip_validation"
    cli(tiny, "--training_dataset", trained, "--save first")
    cli(tiny, "--weights first --training_dataset SyntheticFlow --total_steps 1")
    screen = cli("--evaluate -nw 0 --validation_dataset", scored)
    assert ("were trained on data in" in screen.err) == warns
    assert result("work/evaluation")["sets"]["validation"]["seen"] == warns


@pytest.mark.parametrize(
    "pattern",
    [
        "{scene}/frame_000{n}.flo",
        "flow/{scene}/frame_000{n}.PNG",
        "clean/{scene}/frame000{n}.npy",
        "{i:06d}.pfm",
    ],
)
def test_saved_predictions_are_matched_by_name(cli, pattern):
    root = make_sintel(scenes=SCENES)
    for i, (scene, n) in enumerate([("alley_1", 1), ("alley_1", 2), ("cave_2", 1)]):
        write_truth(root / f"flow/{scene}/frame_000{n}.flo", vector=(10 * i, 0))
        name = Path("theirs", pattern.format(scene=scene, n=n, i=i))
        write_truth(name, vector=(10 * i, 2))
        if name.suffix != ".PNG":
            write_frame(name.with_suffix(".png"))
    screen = cli("--predictions theirs", SINTEL)
    assert result()["metrics"]["EPE"] == 2 and "FlowNet2" not in screen.out and not screen.err
    cli("--config work/config.yaml --save again")
    assert result("again") == result()


def test_our_own_output_scores_as_its_model_does(cli):
    make_sintel(scenes=SCENES)
    cli("--evaluate --model TinyFlow -b 1 --save direct", SINTEL)
    cli("--inference --model TinyFlow --save_flow", SINTEL.replace("validation", "inference"))
    flags = f"--evaluate --predictions work/inference/run.epoch-0-flow-field {SINTEL} --save saved"
    cli(flags)
    assert result("saved")["metrics"] | {"L1": 0} == result("direct")["metrics"] | {"L1": 0}
    other_pass = flags.replace("Clean", "Final")
    index = Path("work/inference/run.epoch-0-flow-field/index.csv")
    resaved = "Title\n" + index.read_text().replace(",", ";").replace("/", "\\")
    for contents in (index.read_bytes(), resaved.encode("utf-16")):
        index.write_bytes(contents)
        assert "by their numbers alone" not in cli(flags).out
        assert "by its index.csv, 000000.flo is not for" in cli.refusal(other_pass)


@pytest.mark.parametrize(
    ("corrupt", "flags", "cause"),
    [
        (lambda: shutil.rmtree("theirs"), "", "--predictions theirs: there is no such folder"),
        (Path("theirs/000001.flo").unlink, "", "1 of 3 pairs have no file, such as 000001"),
        (lambda: write_truth("theirs/000003.flo"), "", "4 numbered files do not match the 3"),
        (lambda: write_truth("theirs/000001.flo", (5, 5)), "", "is 5×5, but its pair is 20×30"),
        (lambda: write_truth("theirs/000001.flo", vector=(np.nan, 0)), "", "no flow at 600 pixels"),
        (
            lambda: None,
            "--predictions sintel/training/clean/cave_2",
            "it has frame_0001.png, where alley_1/frame0001.flo or 000000.flo would do",
        ),
        (lambda: Path("theirs").rename("final"), "--predictions final", "Sintel's other pass"),
        (Path("empty").mkdir, "--predictions empty", "no flow file (.flo, .flo5"),
        (lambda: None, "--model TinyFlow", "without a model"),
        (lambda: None, "--weights a.pth", "exclude each other"),
    ],
)
def test_mismatched_saved_predictions_are_refused(cli, corrupt, flags, cause):
    make_sintel(scenes=SCENES)
    for index in range(3):
        write_truth(f"theirs/{index:06d}.flo")
    corrupt()
    assert cause in cli.refusal("--predictions theirs", SINTEL, flags)


@pytest.mark.parametrize(
    ("dataset", "make", "files", "needed"),
    [
        (
            "MpiSintel --inference_dataset_dstype both",
            lambda: make_sintel("s/test", [("wall", 2)], flow=False),
            ["clean/wall/frame0001.flo", "final/wall/frame0001.flo"],
            "1,104",
        ),
        (
            "Kitti2015",
            lambda: make_kitti(flow=False),
            ["flow/000000_10.png", "flow/000001_10.png"],
            "200",
        ),
        (
            "Kitti2012",
            lambda: make_kitti("k", "colored_0", 1, flow=False),
            ["000000_10.png"],
            "195",
        ),
        (
            "Spring",
            lambda: make_spring("spring/test", ["0003"], truth=None),
            [
                f"0003/flow_{way}_{camera}/flow_{way}_{camera}_000{number}.flo5"
                for way, number in (("BW", 2), ("FW", 1))
                for camera in ("left", "right")
            ],
            "3,960",
        ),
    ],
)
def test_submissions(cli, dataset, make, files, needed):
    flags = "--inference --submission --model Constant --model_u 1.5 --model_v -2 -nw 0"
    screen = cli(flags, "--inference_dataset", dataset, "--inference_dataset_root", make())
    folder = Path("work/inference/run.epoch-0-submission")
    assert sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*")) == files
    flow = read_flow(folder / files[0])
    assert flow.shape == (2, 20, 30) and (flow.T == (1.5, -2)).all()
    assert f"this benchmark takes {needed} files" in screen.err and "ground truth" not in screen.err


def test_submissions_that_a_server_would_refuse(cli):
    flags = f"--inference --submission --model Constant --inference_dataset_root {make_sintel()}"
    assert "has ground truth" in cli(flags).err
    assert "whole frames" in cli.refusal(flags, "--inference_size 8 8")
    assert "is not finite" in cli.refusal(flags, "--model_u inf")
    assert "have a server" in cli.refusal(
        SMALL, "--inference --submission --inference_dataset SyntheticFlow"
    )


@pytest.mark.parametrize(
    "other",
    [
        "FlyingThingsFinal",
        "FlyingThingsClean --validation_dataset_cameras right",
        "FlyingThingsClean --validation_dataset_split train",
    ],
)
def test_numbered_files_are_not_scored_on_pairs_that_look_alike(cli, other):
    make_things()
    cli("--inference --model Constant --save_flow -nw 0 --inference_dataset FlyingThingsClean")
    flags = (
        "--predictions work/inference/run.epoch-0-flow-field -nw 0 --save s --validation_dataset"
    )
    assert "by its index.csv" in cli.refusal(flags, other)
    Path("FlyingThings3D").rename("moved")
    cli(flags, "FlyingThingsClean --validation_dataset_root moved")


def test_linked_folders_count_and_images_do_not(cli):
    make_kitti()
    for name in ("000000_10", "000001_10"):
        write_truth(f"elsewhere/{name}.flo", (20, 30 + int(name[5])))
        write_frame(f"theirs/flow/{name}.png")
    Path("theirs/image_2").symlink_to("../elsewhere")
    Path("KITTI2015/training/flow_noc/000000_10.png").unlink()
    assert (
        "only 1 of 2 pairs have an occlusion mask"
        in cli("--predictions theirs --validation_dataset Kitti2015 -nw 0").err
    )
    assert result()["metrics"]["EPE"] == 0


@pytest.mark.parametrize(
    ("flags", "samples"),
    [
        ("", 1),
        ("--validation_dataset MpiSintelFinal", 1),
        ("--validation_dataset_split all", 3),
        (
            "--training_dataset Spring --training_dataset_split sea_raft "
            "--validation_dataset Spring",
            4,
        ),
    ],
)
def test_a_training_split_reaches_validation(cli, flags, samples):
    make_sintel("MPI-Sintel/flow/training", SCENES), make_spring()
    tiny = "--model Constant --crop_size 8 8 -nw 0 --total_epochs 1"
    screen = cli(tiny, "--training_dataset_split ptlflow", flags)
    assert result()["samples"] == samples and ("are trained on" in screen.out) == (samples == 3)
    cli("--resume work --total_epochs 2")
    assert result()["samples"] == samples


def test_saved_flow_that_is_not_finite_gets_a_warning(cli, register):
    class Broken(Constant):
        def forward(self, frames):
            return super().forward(frames) / 0

    register("model", Broken)
    flags = "--inference --save_flow --model Broken -nw 0 --inference_dataset_root"
    assert "NaN or infinite" in cli(flags, make_sintel()).err


def test_custom_pairs_count_as_seen_once_they_are_trained_on(cli, register):
    register("model", Constant)
    for name in "abcd":
        write_frame(f"own/{name}/1.png"), write_frame(f"own/{name}/2.png")
        write_flo(f"own/{name}/1.flo")
    for table, names in (("ab", "ab"), ("cd", "cd")):
        rows = [f"{name}/1.png,{name}/2.png,{name}/1.flo" for name in names]
        Path(f"own/{table}.csv").write_text("\n".join(["frame1,frame2,flow", *rows]))

    def is_seen(training, validation):
        flags = "--model Constant --crop_size 8 8 -b 1 -nw 0 --total_epochs 1"
        cli(flags, "--training_dataset FlowPairs --training_dataset_root", training)
        cli("--evaluate -nw 0 --weights work --validation_dataset FlowPairs", validation)
        return result("work/evaluation")["sets"]["validation"]["seen"]

    root, fraction = "--validation_dataset_root", "_dataset_validation_fraction 0.5"
    assert is_seen("own/ab.csv", f"{root} {Path('own/ab.csv').absolute()}")
    assert not is_seen("own/ab.csv", f"{root} own/cd.csv")
    assert not is_seen(
        f"own/ab.csv --training{fraction}", f"{root} own/ab.csv --validation{fraction}"
    )
