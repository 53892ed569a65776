"""The Distill strategy: knowledge distillation, in which a student learns a teacher's outputs."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from runner import Batch, Models, Outputs, Setup, Slot, Step, UserError, notice
from runner_distill.cache import OutputCache
from runner_distill.losses import check_comparable, check_shapes
from runner_distill.pruning import Prune, Weight

_LOSS = "distill_loss"


class Distill(Prune):
    """Knowledge distillation: train a student to give a teacher's outputs. It needs no labels.

    Args:
        distill_weight: The weight of --distill_loss.
        task_weight: The weight of the task's own loss, on the samples that have labels.
        clean_view: Show the teacher each whole sample without augmentation. Otherwise it sees the
            student's crop, at its own size.
        cache: A folder that keeps the teacher's outputs, so that it runs only once on each input.
            Runs may share it.
    """

    needs_target = False
    facts_from = "teacher"
    slots: ClassVar[tuple[Slot, ...]] = (
        Slot("teacher", "model", "The model to learn from.", may_be_empty=True),
        Slot(_LOSS, "loss", "Compares the student's output with the teacher's.", may_be_empty=True),
        *Prune.slots,
    )

    def __init__(
        self,
        distill_weight: Weight = 1.0,
        task_weight: Weight = 1.0,
        clean_view: bool = False,
        cache: Path | None = None,
        **pruning: Any,
    ) -> None:
        super().__init__(**pruning)
        if not distill_weight:
            raise UserError("to train without the teacher, use --strategy none", "distill_weight")
        self._distill_weight, self._task_weight = distill_weight, task_weight
        self._clean_view, self._cache_folder = clean_view, cache

    def set_up(self, setup: Setup) -> None:
        super().set_up(setup)
        loss = setup.add_loss(_LOSS)
        check_comparable(loss)
        self._teacher = setup.load_teacher("teacher", self._clean_view)
        self._cache = OutputCache(self._cache_folder, self._teacher) if self._cache_folder else None
        if self._cache:
            self._cache.announce(setup.example)
        if setup.example.target is None:
            notice("The training data has no labels, so the student learns only from the teacher")
        # A teacher or a loss that does not fit must show before the run's folder is touched.
        targets = self._targets(setup.example)
        target, _ = targets[_LOSS]
        check_shapes(loss, setup.run(setup.example).prediction, target)
        setup.run(setup.example, targets=targets)

    def take_step(self, step: Step) -> None:
        self.update(step, self._losses, targets_of=partial(self._targets, is_training=True))

    def validation_scores(self, models: Models, batch: Batch) -> dict[str, Tensor]:
        """Without labels, score how close the student is to the teacher."""
        scores = super().validation_scores(models, batch)
        if batch.target is not None:
            return scores
        _, distill = _split_losses(models.run(batch, targets=self._targets(batch)))
        return distill | scores

    def _targets(self, batch: Batch, is_training: bool = False) -> dict[str, Any]:
        """Run the teacher, and return the target of --distill_loss."""
        if self._cache:
            outputs = self._cache.outputs(batch, is_training)
        else:
            outputs = self._teacher.outputs(self._teacher.inputs(batch))
        return {_LOSS: self._teacher.target(outputs, batch)}

    def _losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        task, distill = _split_losses(outputs)
        total = self._distill_weight * distill["distill"]
        if task and self._task_weight:
            total = total + self._task_weight * next(iter(task.values()))
        return {"total": total} | distill | {k: v for k, v in task.items() if k != "total"}


def _split_losses(outputs: Outputs) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the values of --loss, and those of --distill_loss under their names in the log."""
    prefix = f"{_LOSS}/"
    task = {label: v for label, v in outputs.losses.items() if not label.startswith(prefix)}
    main, *terms = (label for label in outputs.losses if label.startswith(prefix))
    distill = {f"distill_{label.removeprefix(prefix)}": outputs.losses[label] for label in terms}
    return task, {"distill": outputs.losses[main], **distill}
