"""A student learns to make features that a discriminator takes for its teacher's."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Batch, Models, Outputs, Setup, Slot, Step, UserError, notice
from runner_distill.features import FeatureAligner, feature_gap, parse_pair
from runner_distill.masks import magnitude_masks, prunable_weights, sparsity_of
from runner_distill.pruning import (
    Prune,
    Sparsity,
    Weight,
    read_masks,
    task_losses,
    warn_of_empty_layers,
)

#: For each pair of layers, the teacher's features and the student's.
_Features = list[tuple[Tensor, Tensor]]


class Adversarial(Prune):
    """Distil a teacher: the student learns to fool a discriminator at each pair of layers.

    Args:
        pairs: Layers to match, each as TEACHER:STUDENT or one name for both. A Darknet layer goes
            by its number.
        feature_weight: That of the features' losses. At 0 the teacher is left out.
        task_weight: That of the task's own loss.
        mimic_weight: That of the features' squared difference, beside the adversarial loss.
        teacher_sparsity: Take this share of the teacher's weights out first, by magnitude.
        teacher_mask: Likewise those that are zero in this file.
    """

    slots: ClassVar[tuple[Slot, ...]] = (
        Slot("teacher", "model", "The model to learn from.", may_be_empty=True),
        Slot(
            "discriminator",
            "helper",
            "What tells one pair's features apart.",
            default="PatchDiscriminator",
            given=("channels",),
        ),
        Slot("d_optimizer", "optimizer", "How the discriminators are updated.", default="Adam"),
        Slot(
            "d_scheduler",
            "scheduler",
            "How their rate changes.",
            may_be_empty=True,
            schedules="d_optimizer",
        ),
        *Prune.slots,
    )
    slot_defaults: ClassVar[Mapping[str, Any]] = {
        **Prune.slot_defaults,
        "d_optimizer_lr": 2e-4,
        "d_optimizer_betas": (0.5, 0.999),
    }

    def __init__(
        self,
        pairs: tuple[str, ...],
        feature_weight: Weight = 1.0,
        task_weight: Weight = 0.0,
        mimic_weight: Weight = 0.0,
        teacher_sparsity: Sparsity = 0.0,
        teacher_mask: Path | None = None,
        **pruning: Any,
    ) -> None:
        super().__init__(**pruning)
        if not (feature_weight or task_weight):
            raise UserError(
                "it and the feature weight are both 0, so nothing is learnt", "task_weight"
            )
        if not pairs:
            raise UserError("name at least one layer", parameter="pairs")
        self._pairs = list(dict.fromkeys(map(parse_pair, pairs))) if feature_weight else []
        self._teacher_layers = [teacher for teacher, _ in self._pairs]
        self._student_layers = [student for _, student in self._pairs]
        self._feature_weight, self._task_weight = feature_weight, task_weight
        self._mimic_weight = mimic_weight
        self._teacher_sparsity, self._teacher_mask = teacher_sparsity, teacher_mask
        self._aligners: list[FeatureAligner] = []
        self._discriminators: list[nn.Module] = []
        # The task's scores mean nothing while the student's head is untrained.
        self.stage_score = None if task_weight else "feature_gap"

    def set_up(self, setup: Setup) -> None:
        super().set_up(setup)
        if not self._pairs:
            return
        self._prune_teacher(setup, setup.load("teacher"))
        theirs = _example(setup, "teacher", self._teacher_layers)
        ours = _example(setup, "model", self._student_layers)
        for pair, teacher, student in zip(self._pairs, theirs, ours, strict=True):
            if len(teacher) != len(student):
                raise UserError(
                    f"{' and '.join(pair)} give unequally many maps for a sample",
                    "pairs",
                )
            self._aligners.append(aligner := FeatureAligner(teacher, student))
            self._discriminators.append(setup.build("discriminator", channels=aligner.channels))
            setup.train(f"adapter {':'.join(pair)}", aligner)
            setup.train(f"discriminator {':'.join(pair)}", self._discriminators[-1], "d_optimizer")
            sides = zip(pair, (teacher.shape, student.shape), strict=True)
            its, own = (f"{name} ({'×'.join(map(str, shape[1:]))})" for name, shape in sides)
            adapted = ", through an adapter" * isinstance(aligner.adapter, nn.Conv2d)
            notice(f"Matching the teacher's {its} with the student's {own}{adapted}")

    def take_step(self, step: Step) -> None:
        if not self._pairs:
            return self.update(step, lambda batch, outputs: self._with_task({}, outputs))
        seen: dict[int, _Features] = {}

        def student_losses(batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
            features = self._features(step, batch, outputs.features)
            seen[id(batch)] = [(teacher, student.detach()) for teacher, student in features]
            losses = {"adversarial": _mean(F.softplus(-each) for each in self._judge(features, 1))}
            if self._mimic_weight:
                losses["mimic"] = _mean((student - teacher) ** 2 for teacher, student in features)
            total = losses["adversarial"] + self._mimic_weight * losses.get("mimic", 0)
            return self._with_task({"total": self._feature_weight * total, **losses}, outputs)

        def discriminator_losses(batch: Batch) -> dict[str, Tensor]:
            theirs, ours = (self._judge(seen[id(batch)], side) for side in (0, 1))
            return {
                "discriminator": _mean(F.softplus(-each) for each in theirs)
                + _mean(map(F.softplus, ours)),
                "D_teacher": _mean(map(torch.sigmoid, theirs)),
                "D_student_before": _mean(map(torch.sigmoid, ours)),
            }

        def afterwards(batch: Batch) -> dict[str, Tensor]:
            return {"D_student_after": _mean(map(torch.sigmoid, self._judge(seen[id(batch)], 1)))}

        # The student goes first, so that one pass of each model serves both steps.
        self.update(step, student_losses, self._student_layers)
        step.update(discriminator_losses, "d_optimizer")
        step.measure(afterwards)

    def validation_scores(self, models: Models, batch: Batch) -> dict[str, Tensor]:
        scores = super().validation_scores(models, batch)
        if not self._pairs:
            return scores
        ours = models.run(batch, layers=self._student_layers).features
        return scores | {
            "feature_gap": _mean(feature_gap(*pair) for pair in self._features(models, batch, ours))
        }

    def _with_task(self, losses: dict[str, Tensor], outputs: Outputs) -> dict[str, Tensor]:
        if not self._task_weight:
            return losses
        own = task_losses(outputs)
        total = losses.get("total", 0) + self._task_weight * next(iter(own.values()))
        return {"total": total} | {k: v for k, v in (losses | own).items() if k != "total"}

    def _features(self, models: Models, batch: Batch, ours: Sequence[Tensor]) -> _Features:
        theirs = models.run(batch, "teacher", self._teacher_layers).features
        return [aligner(t, s) for aligner, t, s in zip(self._aligners, theirs, ours, strict=True)]

    def _judge(self, features: _Features, side: int) -> list[Tensor]:
        """Each discriminator's logits for the teacher's features (0) or the student's (1)."""
        return [
            judge(pair[side]) for judge, pair in zip(self._discriminators, features, strict=True)
        ]

    def _prune_teacher(self, setup: Setup, teacher: nn.Module) -> None:
        if not (self._teacher_sparsity or self._teacher_mask):
            return
        weights = prunable_weights(teacher)
        masks = read_masks(setup, teacher, self._teacher_mask, weights, "teacher_mask")
        masks = magnitude_masks(weights, self._teacher_sparsity, masks, self._per_layer)
        warn_of_empty_layers(masks)
        for name, mask in masks.items():
            weights[name].mul_(mask)
        notice(f"The teacher's sparsity is {sparsity_of(masks, weights):.1%}")


def _example(setup: Setup, slot: str, layers: Sequence[str]) -> list[Tensor]:
    try:
        return setup.run(setup.example, slot, layers).features
    except UserError as error:
        whose = "teacher" if slot == "teacher" else "student"
        raise UserError(f"in the {whose}, {error}", parameter="pairs") from None


def _mean(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([tensor.mean() for tensor in tensors]).mean()
