"""The core's own flags. Like any component's, they come from signatures and docstrings."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from runner.components.values import Rule, at_least, between

Count = Annotated[int, at_least(1)]
CountOrAll = Annotated[int, Rule("at least 1 or -1 for all", lambda n: n >= 1 or n == -1)]
Positive = Annotated[float, Rule("above 0 and finite", lambda value: 0 < value < math.inf)]
FileName = Annotated[
    str,
    Rule(
        "without slashes and of up to 100 characters",
        lambda name: re.fullmatch(r"[^/\\\x00-\x1f]{1,100}", name) is not None,
    ),
]


@dataclass(frozen=True)
class RunOptions:
    """What to run, and where

    Args:
        task: The kind of problem.
        save: The run's folder.
        name: The start of the names of inference output folders.
        inference: Only run the model on the inference set: no training or validation.
        evaluate: Only score the validation set, once. Without --resume or --weights, it
            takes the best checkpoint in --save.
        resume: A checkpoint, or a run's folder, to go on from. It brings its settings along;
            flags win over them.
        weights: A checkpoint, or a run's folder, to take only the model and its weights from.
        seed: Seeds the weights, the order of the samples and their random crops.
        log_frequency: Log every this many training steps.
    """

    task: str = "flow"
    save: Path = Path("work")
    name: FileName = "run"
    inference: bool = False
    evaluate: bool = False
    resume: Path | None = None
    weights: Path | None = None
    seed: Annotated[int, between(0, 2**63 - 1)] = 1
    log_frequency: Count = 1


@dataclass(frozen=True)
class TrainingOptions:
    """Training

    Args:
        start_epoch: The number of the first epoch.
        total_epochs: The number of the last epoch.
        batch_size: Samples per device, in training and validation.
        train_n_batches: End each epoch after this many batches; -1 for all.
        gradient_clip: Scale the gradients down to at most this norm.
        schedule_lr_frequency: Divide the learning rate every this many steps, but not below
            1e-6; 0 for never.
        schedule_lr_fraction: What the learning rate is divided by.
        skip_training: Validate once, without training.
    """

    start_epoch: Annotated[int, at_least(0)] = 1
    total_epochs: Count = 10000
    batch_size: Count = 8
    train_n_batches: CountOrAll = -1
    gradient_clip: Annotated[float, at_least(0)] | None = None
    schedule_lr_frequency: Annotated[int, at_least(0)] = 0
    schedule_lr_fraction: Positive = 10.0
    skip_training: bool = False


@dataclass(frozen=True)
class ScoringOptions:
    """Validation and inference

    Args:
        validation_frequency: Validate every this many epochs, and after the last.
        validation_n_batches: Validate on only this many batches; -1 for all.
        render_validation: Write the inference set's predictions at each validation.
        skip_validation: Train without validating.
        inference_batch_size: Samples per device, in inference.
        inference_n_batches: Infer on only this many batches; -1 for all.
    """

    validation_frequency: Count = 5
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
        number_gpus: How many GPUs to use; -1 for all, 0 for the CPU.
        no_cuda: Use the CPU even if there is a GPU.
        fp16: Keep the model in half precision, with an fp32 copy for the optimizer.
        fp16_scale: The loss scale that --fp16 starts from. It adapts from there.
    """

    number_workers: Annotated[int, at_least(0)] = 8
    number_gpus: Annotated[int, at_least(-1)] = -1
    no_cuda: bool = False
    fp16: bool = False
    fp16_scale: Positive = 1024.0


@dataclass(frozen=True)
class Options(HardwareOptions, ScoringOptions, TrainingOptions, RunOptions):
    """Every flag of the core."""

    @property
    def trains(self) -> bool:
        return not (self.inference or self.evaluate or self.skip_training)


GROUPS = (RunOptions, TrainingOptions, ScoringOptions, HardwareOptions)
ALIASES = {
    "-b": "batch_size",
    "-s": "save",
    "-nw": "number_workers",
    "--num_workers": "number_workers",
    "-ng": "number_gpus",
    "--summ_iter": "log_frequency",
}
EXCLUSIVE = (("inference", "evaluate"), ("resume", "weights"), ("evaluate", "skip_validation"))
