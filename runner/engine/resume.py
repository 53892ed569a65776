"""Finding where a run starts: its config files, its checkpoint, and the merged settings."""

import copy
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.checkpoint.io import Checkpoint, read_checkpoint
from runner.checkpoint.model_files import restore_model_files
from runner.checkpoint.pretrained import chosen_weights, history_of, published_checkpoint
from runner.checkpoint.restore_config import missing_imports_error, restore_config
from runner.checkpoint.run_dir import (
    find_checkpoint,
    holds_training_run,
    no_checkpoint_error,
    resolve_checkpoint,
    undo_interrupted_move,
)
from runner.checkpoint.upload import download_checkpoint, restore_run
from runner.components.text import Url
from runner.config.config import DEFAULT, Config, Layer, spell_flag
from runner.config.files import default_folder, read_config, with_config_files
from runner.config.objects import ObjectName
from runner.config.options import Options
from runner.config.resolve import STAGES, load_plugins, resolve_options, upload_in
from runner.config.stages import Stage, resolve_stages
from runner.console import notice, warn
from runner.engine.plan import how_to_train_longer, run_is_over
from runner.engine.state import TrainerState
from runner.errors import UnknownComponent, UserError
from runner.hooks import StrategyHooks, hooks_of
from runner.runtime.distributed import World
from runner.storage.remote import Remote


@dataclass(frozen=True)
class ResumePoint:
    """Where a run starts: its stages, its state, and the checkpoints to load, if any.

    Args:
        part_weights: For `--part_weights`, each submodule's name and its checkpoint.
        has_finished: True for a resumed run that has nothing left to train.
        is_idle: True if such a run has nothing to validate on either.
    """

    stages: Sequence[Stage]
    state: TrainerState
    checkpoint: Checkpoint | None = None
    part_weights: Sequence[tuple[str, Checkpoint]] = ()
    has_finished: bool = False
    is_idle: bool = False

    @property
    def config(self) -> Config:
        return self.stages[self.state.stage].config


def find_resume_point(given: Sequence[Layer], world: World) -> ResumePoint:
    """Find where a run with the `given` flags starts: from scratch, or from a checkpoint.

    Flags override config files, which override the checkpoint's settings.
    """
    users = with_config_files(given)
    layers = _without_initial_weights(users)
    names = resolve_options(layers).config
    defaults = [Layer("the configs' names", {"save": default_folder(names)})] if names else []
    options = resolve_options([*defaults, *layers])
    if world.is_main_process:
        for folder in (options.save, options.resume, options.weights):
            if isinstance(folder, Path):
                undo_interrupted_move(folder)
    world.barrier()
    if _restores_upload(options, layers, world):
        users = [*users, Layer(str(options.resume), {"resume": True})]
        layers, options = _without_initial_weights(users), replace(options, resume=True)

    flag, path = _find_checkpoint(options, layers)
    if path is None:
        if options.resume:
            return _restart([*defaults, *users], options, world)
        return _resolve_start([*defaults, *layers], None, world)

    load_plugins(layers)  # A plugin may define the file's format.
    checkpoint = restore_model_files(read_checkpoint(path, flag))
    if options.resume and _is_saved_beside(checkpoint, options):
        defaults.append(Layer(str(path), {"save": path.parent}))
    try:
        layers = [*defaults, *restore_config(checkpoint, options, layers), *layers]
        if not _sets(layers, "model"):
            model = spell_flag("model", layers)
            raise UserError(f"{checkpoint}: its architecture is unknown; name it with {model}")
        start = _resolve_start(layers, checkpoint, world)
    except UnknownComponent as error:
        what, stored = str(checkpoint), checkpoint.config
        raise missing_imports_error(what, stored, given, checkpoint.sources) or error from None
    if options.profile or not (options.trains and flag == "resume"):
        return start
    if start.state.validation_pending or not run_is_over(start.stages, start.state):
        if not checkpoint.training:
            warn(f"{path} holds no training state, so the optimizer and its schedule start anew")
        return start
    return _finished(start, layers, path)


def _restores_upload(options: Options, layers: Sequence[Layer], world: World) -> bool:
    """Download an uploaded run into --save, if it is to be resumed. Return whether it was."""
    if not options.trains or options.print_config or options.profile:
        return False
    upload = upload_in(layers)
    if options.resume is True and upload:
        restore_run(Remote(upload, "upload"), options.save, world, is_required=False)
    if not isinstance(options.resume, Url):
        return False
    is_run = restore_run(Remote(options.resume, "resume"), options.save, world, is_required=True)
    if is_run and not upload:
        notice(f"That copy stays as it is; --upload {options.resume} would keep it up to date")
    return is_run


def _sets(layers: Sequence[Layer], flag: str) -> bool:
    return any(flag in layer.values for layer in layers)


def _without_initial_weights(layers: Sequence[Layer]) -> list[Layer]:
    """Drop `--weights` under `--resume`, so that the same command can be given again to resume."""
    resume = resolve_options(layers, only=["resume"]).resume
    if not resume:
        return list(layers)
    giver = max(index for index, layer in enumerate(layers) if "resume" in layer.values)
    return [
        layer.without(lambda flag: flag == "weights") if resume is True or index < giver else layer
        for index, layer in enumerate(layers)
    ]


def _find_checkpoint(options: Options, layers: Sequence[Layer]) -> tuple[str, Path | None]:
    """Return the flag that names the checkpoint, and the file, or None if there is none."""
    flag = spell_flag("weights", layers)[2:] if options.weights else "resume"
    path = options.weights or options.resume
    best = bool(options.weights) or not options.trains
    if path is None and (options.is_pretrained or options.predictions):
        return flag, None
    if path is None or path is True:
        # A model object is evaluated with the weights that it has.
        has_object = any(isinstance(layer.values.get("model"), ObjectName) for layer in layers)
        is_wanted = path or (options.evaluate and not has_object)
        found = find_checkpoint(options.save, best) if is_wanted else None
        if options.evaluate and not (found or _sets(layers, "model")):
            raise no_checkpoint_error(options.save, "--evaluate: ")
        return flag, found
    if isinstance(path, Url):
        return flag, download_checkpoint(Remote(path, flag), best)
    if not path.is_dir():
        return flag, path
    found = find_checkpoint(path, best)
    if found is None and (best or not holds_training_run(path)):
        raise no_checkpoint_error(path, f"--{flag}: ")
    return flag, found


def _is_saved_beside(checkpoint: Checkpoint, options: Options) -> bool:
    """Tell whether `--save` should default to the checkpoint's folder."""
    if isinstance(options.resume, Path) and options.resume.is_dir():
        return True
    return options.trains and checkpoint.is_resumed and holds_training_run(checkpoint.path.parent)


def _restart(layers: Sequence[Layer], options: Options, world: World) -> ResumePoint:
    """Start from the beginning, for a `--resume` of a run that has no checkpoint yet."""
    folder = options.resume if isinstance(options.resume, Path) else options.save
    recorded = folder / "config.yaml"
    has_run = holds_training_run(folder) and recorded.exists()
    stored = read_config(recorded, str(recorded)) if has_run else {}
    if not options.trains or not (stored or _sets(layers, "model") or _sets(layers, STAGES)):
        raise no_checkpoint_error(folder, "--resume: ")
    notice(f"{folder} holds no checkpoint yet, so the run starts from its beginning")
    below = Layer(str(recorded), stored | {"save": folder}, trusted=False)
    above = [layer.without(lambda flag: flag in ("resume", "config")) for layer in layers]
    if stored.get("resume"):  # it had itself started from another run's checkpoint
        above.append(Layer(str(recorded), {"resume": stored["resume"]}))
    try:
        return find_resume_point([below.without(lambda flag: flag == "plugin"), *above], world)
    except UnknownComponent as error:
        raise missing_imports_error(f"--resume {folder}", stored, layers, {}) or error from None


def _finished(start: ResumePoint, layers: Sequence[Layer], path: Path) -> ResumePoint:
    """Turn the resume of a finished run into one validation of it."""
    config = start.config
    is_idle = config.options.skip_validation or config["validation_dataset"] is None
    # Without labels only the strategy could score it, and that runs only in training.
    is_idle |= not hooks_of(config.factories["strategy"], StrategyHooks).needs_target
    notice(
        f"{path} has finished, at epoch {start.state.latest_epoch}"
        f"{'' if is_idle else ', so it is only validated'}. "
        f"To go on, {how_to_train_longer(start.stages, start.state)}; or start anew with --weights."
    )
    scoring = {"skip_training": True, "seed": config["seed"]}
    stages = resolve_stages([*layers, Layer(str(path), scoring)])
    return replace(start, stages=stages, has_finished=True, is_idle=is_idle)


def _resolve_start(
    layers: Sequence[Layer], checkpoint: Checkpoint | None, world: World
) -> ResumePoint:
    """Resolve the stages, and restore the trainer's state or create a new one."""
    options = resolve_options(layers)
    resumed = checkpoint if checkpoint and checkpoint.is_resumed and options.trains else None
    if options.seed == "random":
        seed = resumed.config.get("seed") if resumed else world.gather(secrets.randbelow(2**31))[0]
        layers = [*layers, Layer("--seed random", {"seed": seed})]
    stages = resolve_stages(layers)
    if resumed:
        if resumed.config.get("plugin") and not options.plugin:
            raise UnknownComponent(f"{resumed}: its run used --plugin")
        return ResumePoint(stages, _stored_state(resumed, stages), resumed)

    if options.is_pretrained and not checkpoint:
        name, weights = chosen_weights(stages[0].config)
        # A model's flags count only from the layer that names it.
        settings = {"model": stages[0].config["model"], **weights.settings}
        stages = resolve_stages([Layer(f"the weights {name}", settings), *layers])
        checkpoint = None if options.print_config else published_checkpoint(stages[0].config)
    first, last = options.start_epoch, options.total_epochs
    if options.trains and first > last:
        raise UserError(f"--start_epoch {first} is past --total_epochs {last}")
    epoch = _epochs_done(checkpoint, stages[0].config)
    state = TrainerState(epoch, stage_start=(epoch, 0), schedule_start=(epoch, 0))
    state.stage = 0 if options.trains else len(stages) - 1
    if checkpoint and not (options.trains or options.inference):
        state.step = checkpoint.step  # so that the scores are logged where the weights belong
    # A run that is resumed, if only to be scored, has its parts in its checkpoint.
    has_parts = checkpoint and checkpoint.flag == "resume"
    parts = [] if has_parts else [_read_part(text) for text in options.part_weights]
    if checkpoint:
        state.history += copy.deepcopy(history_of(checkpoint, stages[0].config))
    for part, source in parts:
        history = history_of(source, stages[0].config)
        state.history += [entry | ({"part": part} if part else {}) for entry in history]
    return ResumePoint(stages, state, checkpoint, parts)


def _read_part(specification: str) -> tuple[str, Checkpoint]:
    part, equals, name = specification.partition("=")
    if not equals or "/" in part:
        part, name = "", specification
    found = resolve_checkpoint(Path(name).expanduser(), best=True, context="--part_weights: ")
    return part, read_checkpoint(found, "part_weights")


def _stored_state(checkpoint: Checkpoint, stages: Sequence[Stage]) -> TrainerState:
    try:
        state = TrainerState.from_stored(checkpoint.training["progress"])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{checkpoint}: its stored progress is damaged; try --weights") from None
    state.stage = min(state.stage, len(stages) - 1)
    start = stages[0].config.settings["start_epoch"]
    if start.source != DEFAULT and start.value != checkpoint.config.get("start_epoch"):
        state.epoch, state.samples_in_epoch = start.value - 1, 0
    return state


def _epochs_done(checkpoint: Checkpoint | None, config: Config) -> int:
    """Return the number of the epoch before the first one that this run trains."""
    given = config.settings["start_epoch"].source != DEFAULT or config.options.inference
    if given or not checkpoint or checkpoint.flag != "resume":
        return config.options.start_epoch - 1
    # flownet2-pytorch repeats the stored epoch when it resumes; our own checkpoints do not.
    return checkpoint.latest_epoch if checkpoint.config else max(checkpoint.epoch - 1, 0)
