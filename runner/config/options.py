"""The core's own flags. Like a component's, they come from signatures and docstrings."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from runner.components.text import Url
from runner.components.values import Rule, at_least

Count = Annotated[int, at_least(1)]
CountOrNever = Annotated[int, at_least(0)]
CountOrAll = Annotated[int, Rule("at least 1 or -1 for all", lambda n: n >= 1 or n == -1)]
Positive = Annotated[float, Rule("above 0 and finite", lambda value: 0 < value < math.inf)]
Factor = Annotated[float, Rule("at least 0 and finite", lambda value: 0 <= value < math.inf)]
_FILE_NAME = re.compile(r"[^/\\\x00-\x1f]{1,100}")
FileName = Annotated[str, Rule("without slashes and of up to 100 characters", _FILE_NAME.fullmatch)]


@dataclass(frozen=True)
class RunOptions:
    """What to run, and where

    Args:
        task: The kind of problem. It is usually inferred from the checkpoint or the components.
        config: YAML, JSON, TOML or Python files of settings, or recipes such as
            flow/quickstart. Later ones win, and flags win over all. May be repeated.
        plugin: Python files, packages or modules with more components. May be repeated.
        no_local_plugins: Do not import what is in ./plugins.
        save: The run's folder. With --config it is work/<the configs' names>.
        upload: Keep a copy of the run's records and checkpoints at this URL: s3://, gs://,
            file:// or any other of fsspec's.
        name: The prefix of the inference output folders' names.
        inference: Only run the model on the inference set: no training or validation.
        evaluate: Only score the validation set, once. Without --resume or --weights, it
            takes the best checkpoint in --save.
        print_config: Only show each setting and where it came from.
        profile: Only time a few training steps, and write a trace.
        seed: The seed for the weights, the sample order and augmentation. `random` picks one
            and records it.
        log_frequency: Log every this many training steps.
        log_image_frequency: Of each image and histogram that `runner.log` gets in training, keep
            one in this many steps.
        verbose: Show every argument, and the time that each part of the set-up takes.
        quiet: Show only warnings and the result. log.txt still gets everything.
    """

    task: str = "flow"
    config: tuple[str, ...] = ()
    plugin: tuple[str, ...] = ()
    no_local_plugins: bool = False
    save: Path = Path("work")
    name: FileName = "run"
    inference: bool = False
    evaluate: bool = False
    print_config: bool = False
    profile: bool = False
    seed: Annotated[int, Rule("from 0 to 2**62", lambda n: 0 <= n <= 2**62)] | Literal["random"] = 1
    log_frequency: Count = 1
    upload: Url | None = None
    log_image_frequency: Count = 100
    verbose: bool = False
    quiet: bool = False


@dataclass(frozen=True)
class CheckpointOptions:
    """Weights and checkpoints

    Args:
        resume: A checkpoint, or a run's folder, to resume; without a value, the latest in --save
            or --upload. Its settings are restored, and flags override them.
        weights: A checkpoint, or a run's folder, to take only the model and its weights from.
        pretrained: Start from the model's published weights, which are downloaded if needed.
        pretrained_name: Which published weights, if there are several. It implies --pretrained.
        part_weights: Checkpoints for parts of the model: PART=FILE for the submodule PART, or
            FILE for the tensors of the same names. May be repeated.
        init: Re-initialise convolutions and linear layers this way, with zero biases.
        checkpoint_frequency: Also save every this many steps; 0 for only after each epoch.
        keep_checkpoints: Keep a file for each of the last this many epochs.
        no_checkpoints: Save no checkpoint at all.
    """

    resume: Literal[True] | Path | Url | None = None
    weights: Path | Url | None = None
    pretrained: bool = False
    pretrained_name: str | None = None
    part_weights: tuple[str, ...] = ()
    init: Literal["xavier_uniform", "xavier_normal"] | None = None
    checkpoint_frequency: CountOrNever = 0
    keep_checkpoints: CountOrNever | Literal["all"] = 0
    no_checkpoints: bool = False


@dataclass(frozen=True)
class TrainingOptions:
    """Training

    Args:
        start_epoch: The number of the first epoch.
        total_epochs: The number of the last epoch. Its default does not cut --total_steps or
            stages short.
        total_steps: Stop after this many steps.
        stage_steps: Cut each stage of a config to this many steps, for a dry run.
        early_stop: Stop when this many validations in a row bring no new best; 0 for never.
        batch_size: Samples per device, in training and validation.
        accumulate: Add up the gradients of this many batches for each step.
        collate_fn: A function or class that makes a batch from a list of a dataset's items. By
            default the dataset's own `collate_fn`, if it has one.
        train_n_batches: End each epoch after this many steps; -1 for all.
        gradient_clip: Scale the gradients down to at most this norm.
        schedule_lr_frequency: Divide the learning rate every this many steps, but not below
            1e-6; 0 for never.
        schedule_lr_fraction: What the learning rate is divided by.
        schedule_unit: Step --scheduler after each step or each epoch, if not as it usually is.
        lr_scale: Multiply the learning rate of submodules or parameters, by name or with * and ?,
            as in 'backbone*=0.1'. Of several that match, the last counts.
        no_bias_decay: No weight decay on biases and on the weights of normalisation layers.
        freeze: Submodules or parameters not to train, by name or with * and ?.
        freeze_batch_norm: Keep BatchNorm's statistics as they are; its weights still learn.
        skip_training: Validate once, without training.
    """

    start_epoch: Annotated[int, at_least(0)] = 1
    total_epochs: Count = 10000
    total_steps: Count | None = None
    stage_steps: Count | None = None
    early_stop: CountOrNever = 0
    batch_size: Count = 8
    accumulate: Count = 1
    collate_fn: Callable[[list[Any]], object] | None = None
    train_n_batches: CountOrAll = -1
    gradient_clip: Annotated[float, at_least(0)] | None = None
    schedule_lr_frequency: CountOrNever = 0
    schedule_lr_fraction: Positive = 10.0
    schedule_unit: Literal["step", "epoch"] | None = None
    lr_scale: dict[str, Factor] | None = None
    no_bias_decay: bool = False
    freeze: tuple[str, ...] | None = None
    freeze_batch_norm: bool = False
    skip_training: bool = False


@dataclass(frozen=True)
class ScoringOptions:
    """Validation and inference

    Args:
        metrics: The metrics to compute. Each has a best checkpoint; the first is the main one.
            --metrics_PARAMETER sets a parameter of all that have it.
        predictions: Score the files in this folder, from any tool, in place of a model's output.
        validation_frequency: Validate every this many epochs, and after the last.
        validation_steps: Validate every this many steps instead, and after the last.
        validation_n_batches: Validate on only this many batches; -1 for all.
        render_validation: Write the inference set's predictions at each validation.
        skip_validation: Train without validating.
        inference_batch_size: Samples per device, in inference.
        inference_n_batches: Infer on only this many batches; -1 for all.
    """

    metrics: tuple[str, ...] = ()
    predictions: Path | None = None
    validation_frequency: Count = 5
    validation_steps: Count | None = None
    validation_n_batches: CountOrAll = -1
    render_validation: bool = False
    skip_validation: bool = False
    inference_batch_size: Count = 1
    inference_n_batches: CountOrAll = -1


@dataclass(frozen=True)
class HardwareOptions:
    """Hardware

    Args:
        number_workers: Processes that load data, at most one per core; 0 loads it in the
            main process.
        devices: The GPUs to use by number, such as 0,2; or the CPU; or Apple's GPU.
        number_gpus: How many GPUs to use; -1 for all, 0 for the CPU.
        no_cuda: Use the CPU even if there is a GPU.
        fp16: Keep the model in half precision, with an fp32 copy for the optimizer.
        fp16_scale: The loss scale that --fp16 and --amp fp16 start from. It adapts from there.
        amp: Keep the model in fp32, and run it under autocast in this type. auto is bf16 on a
            device that has units for it, and otherwise fp32.
        compile: Run the model through torch.compile.
        compile_mode: torch.compile's mode. On a GPU, reduce-overhead replays CUDA graphs, which
            helps a model of many small operations.
        deterministic: Turn cuDNN's autotuner off, and prefer repeatable GPU kernels.
        no_find_unused_parameters: Under torchrun, do not search each step for parameters that get
            no gradient. That is faster, and an error if there are any.
    """

    number_workers: Annotated[int, at_least(0)] = 8
    devices: Literal["cpu", "mps"] | tuple[Annotated[int, at_least(0)], ...] | None = None
    number_gpus: Annotated[int, at_least(-1)] = -1
    no_cuda: bool = False
    fp16: bool = False
    fp16_scale: Annotated[float, Rule("above 0, up to 2**32", lambda n: 0 < n <= 2**32)] = 1024.0
    amp: Literal["bf16", "fp16", "auto"] | None = None
    compile: bool = False
    compile_mode: Literal["default", "reduce-overhead", "max-autotune"] = "default"
    deterministic: bool = False
    no_find_unused_parameters: bool = False


@dataclass(frozen=True)
class Options(HardwareOptions, ScoringOptions, TrainingOptions, CheckpointOptions, RunOptions):
    """Every flag of the core."""

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained or self.pretrained_name is not None

    @property
    def trains(self) -> bool:
        return not (self.inference or self.evaluate or self.skip_training or self.predictions)


GROUPS = (RunOptions, CheckpointOptions, TrainingOptions, ScoringOptions, HardwareOptions)
ALIASES = {
    "-b": "batch_size",
    "-s": "save",
    "-nw": "number_workers",
    "--num_workers": "number_workers",
    "-ng": "number_gpus",
    "--summ_iter": "log_frequency",
}
REPEATABLE = ("config", "plugin", "part_weights", "freeze", "lr_scale")
EXCLUSIVE = (
    ("inference", "evaluate"),
    ("resume", "weights"),
    ("pretrained", "weights"),
    ("pretrained_name", "weights"),
    *(("predictions", flag) for flag in ("resume", "weights", "pretrained", "pretrained_name")),
    *(("predictions", flag) for flag in ("inference", "render_validation", "profile")),
    ("evaluate", "skip_validation"),
    ("fp16", "amp"),
    ("verbose", "quiet"),
    ("scheduler", "schedule_lr_frequency"),
    ("devices", "number_gpus"),
    ("devices", "no_cuda"),
    ("no_checkpoints", "keep_checkpoints"),
    ("no_checkpoints", "checkpoint_frequency"),
    ("profile", "inference"),
    ("profile", "evaluate"),
    ("profile", "skip_training"),
)

#: Newer flags of the core. If a task has a flag of the same name, the core leaves it to the task.
YIELD_TO_TASK = (
    *("upload", "collate_fn", "lr_scale", "validation_steps"),
    *("log_image_frequency", "verbose", "quiet", "no_find_unused_parameters"),
)
#: Flags that apply to one command only, and that checkpoints and config.yaml do not store.
UNSTORED = ("save", "config", "print_config", "profile", "no_local_plugins", "stage_steps")
#: These are not stored either, but a task's own flag of the same name is.
UNSTORED_CORE_FLAGS = ("upload", "verbose", "quiet")
WEIGHT_SOURCES = ("resume", "weights", "pretrained", "pretrained_name", "part_weights")
#: Flags that say where a run starts, and so differ each time that it is resumed.
STARTING = (*WEIGHT_SOURCES, "start_epoch")
PLUGIN_FLAGS = ("plugin", "no_local_plugins")
MODE = ("inference", "evaluate", "skip_training", "predictions")
#: Flags that change neither a run's weights nor its scores.
BOOKKEEPING = (
    *("name", "log_frequency", "log_image_frequency", "verbose", "quiet", "number_workers"),
    *("checkpoint_frequency", "keep_checkpoints", "no_checkpoints"),
)
DEVICE_CHOICE = ("devices", "number_gpus", "no_cuda")
