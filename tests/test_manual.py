"""The manual is true: its tutorials run, its links resolve, and the flags that it names exist."""

import fnmatch
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from manual import DOCS, ROOT, follow, read
from release.public_api import public_flags
from runner.compat import OLD_NAMES
from runner_flow.formats import read_flow
from support import logged, result

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

#: The prefixes that each kind of component's parameters get as flags.
FLAG_PREFIXES = {
    "model": ["model_"],
    "loss": ["loss_", "distill_loss_"],
    "dataset": ["dataset_", "training_dataset_", "validation_dataset_", "inference_dataset_"],
    "optimizer": ["optimizer_"],
    "scheduler": ["scheduler_"],
    "callback": ["callback_"],
    "helper": ["discriminator_"],
    "strategy": ["strategy_", ""],  # the names of a strategy's slots have no prefix
}
#: The flags of other programs that the manual names.
FOREIGN_FLAGS = {
    "torchrun": "nproc_per_node nnodes max_restarts rdzv_backend rdzv_endpoint rdzv_id local_addr",
    "Slurm": "nodes ntasks_per_node gpus_per_node cpus_per_task requeue open_mode",
    "tensorboard": "logdir",
    "benchmarks": "peers device precision rounds raft raft_small footage textures clip",
}
#: The flags of the manual's example classes, and placeholders.
EXAMPLE_FLAGS = """model_kernel_size model_norm loss_epsilon strategy_strength hint_optimizer
    hint_optimizer_lr flag model_encoder model_encoder_width model_config_head_act model_act
    model_config_head_hidden model_num_labels model_ignore_mismatched_sizes metrics_
    model_pretrained_model_name_or_path training_dataset_urls validation_dataset_urls metrics_task
    metrics_num_classes training_dataset_transforms_0_p"""
#: runner's flags that are no parameter of one of its own classes.
UNDECLARED_FLAGS = "help dataset stages teacher_weights teacher_pretrained loss_label_smoothing"
UNDECLARED_FLAGS += " teacher_image_size teacher_input_range teacher_inference_scale"


def test_the_readme_class_gets_flags_and_trains(cli):
    (words,) = [words for program, *words in follow(ROOT / "README.md") if program == "runner"]
    cli(*words, "--validation_n_batches 1 -b 1 -nw 0")
    assert result()["step"] == 20
    assert runner.load_model("work").encode.weight.shape == (16, 6, 3, 3)


def test_your_own_model(cli):
    output = ""
    for program, *words in follow(DOCS / "tutorials/your-own-model.md"):
        if program == "python":
            runpy.run_path(words[0], run_name="__main__")
        else:
            output += cli(*words, "--train_n_batches 30 --validation_n_batches 2").out
    assert "--model_width INT The number of features per patch." in " ".join(output.split())
    assert [row["epoch"] for row in logged(phase="validation")] == [2, 3]
    assert result()["metrics"]["EPE"] < result()["metrics"]["zero_flow_EPE"]
    assert read_flow("work/inference/run.epoch-0-flow-field/000007.flo").shape == (2, 101, 203)
    assert "CharbonnierLoss" in result("work/tuned")["metrics"]
    assert result("work/script")["step"] == 5


def test_your_own_task(cli):
    for _, *words in follow(DOCS / "tutorials/your-own-task.md"):
        cli(*words)
    assert result()["metrics"]["accuracy"] == 100


def test_packaging_a_plugin(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    follow(DOCS / "tutorials/your-own-task.md")
    for program, *words in follow(DOCS / "tutorials/packaging.md"):
        if program == "mv":
            Path(words[0]).rename(words[1])
            continue
        if program == "pip":  # install outside the environment, and download nothing
            words += ["--target", "site", "--no-deps", "--no-index", "--no-build-isolation"]
        command = [sys.executable, "-m", program, *words]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert result("work/quick")["metrics"]["accuracy"] == 100
    assert done.stdout == "(()()) is balanced\n())(() is not\n"


def test_strategies(cli):
    for _, *words in follow(DOCS / "tutorials/strategies.md"):
        cli(*words, "--train_n_batches 2 --validation_n_batches 1 -b 4 -nw 0")
    row = logged("work/big", "training")[0]
    assert row["total"] > row["CrossEntropyLoss"]
    row = logged("work/small", "training")[0]
    assert row["hint_lr"] == 0.1 and row["total"] > row["hint"] > 0


def prose_of(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def links_of(page):
    """Return the file and the anchor of each relative link."""
    text = re.sub(r"`[^`\n]*`", "", prose_of(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_resolve(page):
    for target, anchor in links_of(page):
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target), target


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links_of(index)}
    assert set(DOCS.rglob("*.md")) - listed == {index}


def test_every_flag_in_the_manual_exists():
    known = set(" ".join([*FOREIGN_FLAGS.values(), EXAMPLE_FLAGS, UNDECLARED_FLAGS]).split())
    for owner, flags in public_flags().items():
        for prefix in FLAG_PREFIXES.get(owner.split()[0], [""]):
            known |= {prefix + flag for flag in flags.split()}
    for page in PAGES:
        text = re.sub(r"(_dataset|--callback)\d", r"\1", read(page))  # numbered slots
        for flag in re.findall(r"(?<![\w-])--([a-z][\w*-]*)", text):
            assert fnmatch.filter(known, flag.replace("-", "_")), f"--{flag} in {page.name}"


def test_every_old_name_is_listed():
    text = read(DOCS / "reference/renamed.md")
    for old, new in OLD_NAMES.items():
        assert re.search(rf"`{old}\b.*`{new}\b", text)


def test_logging(cli):
    for program, *words in follow(DOCS / "guides/logging.md"):
        if program == "runner":
            cli(*words, "--crop_size 16 16 -b 1 -nw 0 --total_steps 2 --validation_n_batches 1")
    assert 0 < logged()[0]["dead_units"] < 1
    assert Path("work/gallery/gallery/training/features/1.png").exists()
