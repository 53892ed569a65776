"""Where a run starts from: its checkpoint, and the settings that come with that."""

from collections.abc import Sequence
from pathlib import Path

from runner.config.config import DEFAULT, FALLBACK, Config, Layer
from runner.config.options import Options
from runner.config.resolve import find_task, resolve, resolve_options
from runner.config.slots import DATASET_SLOTS, SLOTS
from runner.console import notice
from runner.engine.checkpoints import Checkpoint, read_checkpoint
from runner.engine.folder import checkpoint_in, holds_training_run
from runner.errors import UserError
from runner.task import Task

#: These belong to one command, or to one machine, and are never taken from a checkpoint.
_NOT_RESUMED = (
    *("save", "resume", "weights", "start_epoch", "inference", "evaluate", "skip_training"),
    *("number_workers", "number_gpus", "no_cuda"),
)


def configure(layers: Sequence[Layer]) -> tuple[Config, Checkpoint | None]:
    """Resolve the user's layers on top of what the checkpoint that they name brings along."""
    options = resolve_options(layers)
    flag, path = _find_checkpoint(options)
    if path is None:
        return _checked(resolve(layers)), None

    checkpoint = read_checkpoint(path, flag)
    task = find_task(resolve_options([Layer(str(path), _task_of(checkpoint)), *layers]).task)
    below = _inherited(checkpoint, options, task)
    if not any("model" in layer.values for layer in (*below, *layers)):
        raise UserError(f"{checkpoint}: the architecture is not recognised; name it with --model")
    if flag == "resume" and _is_saved_beside(checkpoint, options):
        below.append(Layer(str(path), {"save": path.parent}))
    config = resolve([*below, *layers])

    if options.trains and flag == "resume" and _is_finished(checkpoint, config):
        notice(
            f"{path} is at epoch {checkpoint.epoch} of {config['total_epochs']}, so it is only "
            "validated. Raise --total_epochs to go on, or start anew from it with --weights."
        )
        config = resolve([*config.layers, Layer(str(path), {"skip_training": True})])
    return _checked(config), checkpoint


def _checked(config: Config) -> Config:
    first, last = config.options.start_epoch, config.options.total_epochs
    if config.options.trains and first > last:
        raise UserError(f"--start_epoch {first} is past --total_epochs {last}")
    return config


def epochs_done(checkpoint: Checkpoint | None, config: Config) -> int:
    """The number of the epoch before the first one that this run trains."""
    given = config.settings["start_epoch"].source != DEFAULT
    if given or not checkpoint or checkpoint.flag != "resume" or config.options.inference:
        return config.options.start_epoch - 1
    # flownet2-pytorch resumes at the stored epoch, and we after it.
    return checkpoint.epoch if checkpoint.config else max(checkpoint.epoch - 1, 0)


def _find_checkpoint(options: Options) -> tuple[str, Path | None]:
    flag = "weights" if options.weights else "resume"
    path = options.weights or options.resume
    if path is None:
        evaluates_folder = options.evaluate and options.save.is_dir()
        return flag, checkpoint_in(options.save, "save", best=True) if evaluates_folder else None
    if not path.is_dir():
        return flag, path
    found = checkpoint_in(path, flag, best=flag == "weights" or not options.trains)
    if found is None:
        raise UserError(f"--{flag} {path}: this folder holds no <Model>_checkpoint.pth.tar")
    return flag, found


def _task_of(checkpoint: Checkpoint) -> dict[str, str]:
    return {"task": checkpoint.config["task"]} if "task" in checkpoint.config else {}


def _inherited(checkpoint: Checkpoint, options: Options, task: type[Task]) -> list[Layer]:
    source = str(checkpoint.path)
    if not checkpoint.config:
        model = task.recognise(checkpoint.weights)
        return [Layer(source, model.as_flags("model"))] if model else []

    def of_slots(slots: Sequence[str]) -> dict[str, object]:
        owned = [SLOTS[slot] for slot in SLOTS if slot in slots]
        return {k: v for k, v in checkpoint.config.items() if any(s.owns(k) for s in owned)}

    if checkpoint.flag == "resume" and options.trains:
        fallbacks = of_slots(checkpoint.fallbacks)
        skipped = (*_NOT_RESUMED, *fallbacks)
        resumed = {flag: v for flag, v in checkpoint.config.items() if flag not in skipped}
        return [Layer(source, resumed), Layer(FALLBACK, fallbacks)]

    # Scoring and inference take the run's model and data, but none of its limits.
    slots = ["model"]
    if checkpoint.flag == "resume":
        slots += [slot for slot in DATASET_SLOTS if slot not in checkpoint.fallbacks]
        slots += [] if options.inference else ["loss"]
    kept = {k: v for k, v in checkpoint.config.items() if k in ("task", *task.weight_options)}
    return [Layer(source, kept | of_slots(slots))]


def _is_saved_beside(checkpoint: Checkpoint, options: Options) -> bool:
    """Whether `--save` defaults to the checkpoint's folder rather than to ./work."""
    if options.resume and options.resume.is_dir():
        return True
    continues = options.trains and bool(checkpoint.training)
    return continues and holds_training_run(checkpoint.path.parent)


def _is_finished(checkpoint: Checkpoint, config: Config) -> bool:
    if config.settings["start_epoch"].source != DEFAULT:
        return False
    owes_validation = checkpoint.training.get("progress", {}).get("owes_validation", False)
    return epochs_done(checkpoint, config) >= config["total_epochs"] and not owes_validation
