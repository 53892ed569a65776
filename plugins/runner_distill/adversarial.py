"""The Adversarial strategy: feature distillation against a discriminator."""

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
_TEACHER, _STUDENT = 0, 1


class Adversarial(Prune):
    """Adversarial distillation: train a student's features to look like a teacher's, as in a GAN.

    Args:
        pairs: The layers to match, each as TEACHER:STUDENT or one name for both. Give a Darknet
            layer by its number.
        feature_weight: The weight of the feature losses. At 0 the teacher is not used.
        task_weight: The weight of the task's own loss.
        mimic_weight: Among the feature losses, the weight of the features' mean squared error.
        teacher_sparsity: First prune this fraction of the teacher's weights, by magnitude.
        teacher_mask: First prune the teacher's weights that are zero in this file.
        adversarial_weight: Among the feature losses, the weight of the adversarial one. At 0 there
            are no discriminators.
        standardise: Give each channel of the teacher's features a mean of 0 and a variance of 1.
        own_size: Show the teacher the student's crop at its own image size. Otherwise it gets the
            student's inputs.
    """

    slots: ClassVar[tuple[Slot, ...]] = (
        Slot("teacher", "model", "The model to learn from.", may_be_empty=True),
        Slot(
            "discriminator",
            "helper",
            "The model that tells the teacher's features from the student's, for each pair.",
            default="PatchDiscriminator",
            given=("channels",),
        ),
        Slot("d_optimizer", "optimizer", "The discriminators' optimizer.", default="Adam"),
        Slot(
            "d_scheduler",
            "scheduler",
            "The discriminators' learning rate schedule.",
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
        adversarial_weight: Weight = 1.0,
        standardise: bool = False,
        own_size: bool = False,
        **pruning: Any,
    ) -> None:
        super().__init__(**pruning)
        if not (feature_weight or task_weight):
            raise UserError(
                "it and the feature weight are both 0, so nothing is learnt", "task_weight"
            )
        if feature_weight and not (adversarial_weight or mimic_weight):
            raise UserError("it and the mimic weight are both 0", "adversarial_weight")
        if not pairs:
            raise UserError("name at least one layer", parameter="pairs")
        self._pairs = list(dict.fromkeys(map(parse_pair, pairs))) if feature_weight else []
        self._teacher_layers = [teacher for teacher, _ in self._pairs]
        self._student_layers = [student for _, student in self._pairs]
        self._feature_weight, self._task_weight = feature_weight, task_weight
        self._adversarial_weight, self._mimic_weight = adversarial_weight, mimic_weight
        self._standardise, self._has_own_size = standardise, own_size
        self._teacher_sparsity, self._teacher_mask = teacher_sparsity, teacher_mask
        self._aligners: list[FeatureAligner] = []
        self._discriminators: list[nn.Module] = []
        # The task's scores mean nothing while the student's head is untrained.
        self.stage_score = None if task_weight else "feature_gap"

    def set_up(self, setup: Setup) -> None:
        super().set_up(setup)
        if not self._pairs:
            return
        self._prune_teacher(setup, setup.load("teacher", self._has_own_size))
        teacher_features = _example_features(setup, "teacher", self._teacher_layers)
        student_features = _example_features(setup, "model", self._student_layers)
        for example in zip(self._pairs, teacher_features, student_features, strict=True):
            self._set_up_pair(setup, *example)

    def _set_up_pair(
        self, setup: Setup, pair: tuple[str, str], teacher: Tensor, student: Tensor
    ) -> None:
        """Build the aligner and the discriminator of one pair of layers, from example features."""
        if len(teacher) != len(student):
            layers = " and ".join(pair)
            raise UserError(f"{layers} give different numbers of maps for a sample", "pairs")
        aligner = FeatureAligner(teacher, student, self._standardise)
        setup.train(f"adapter {':'.join(pair)}", aligner)
        self._aligners.append(aligner)
        if self._adversarial_weight:
            discriminator = setup.build("discriminator", channels=aligner.channels)
            setup.train(f"discriminator {':'.join(pair)}", discriminator, "d_optimizer")
            self._discriminators.append(discriminator)
        message = (
            f"Matching the teacher's {pair[0]} ({_format_shape(teacher)}) "
            f"with the student's {pair[1]} ({_format_shape(student)})"
        )
        if isinstance(aligner.adapter, nn.Conv2d):
            message += ", through an adapter"
        notice(message)

    def take_step(self, step: Step) -> None:
        """One training step: update the student, then the discriminators on the same features."""
        if not self._pairs:
            return self.update(step, lambda batch, outputs: self._add_task_loss({}, outputs))
        detached: dict[int, _Features] = {}  # by the batch's id

        def student_losses(batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
            features = self._aligned_features(step, batch, outputs.features)
            detached[id(batch)] = [(teacher, student.detach()) for teacher, student in features]
            losses = {}
            if self._discriminators:
                fake = self._discriminate(features, _STUDENT)
                losses["adversarial"] = _mean(F.softplus(-logits) for logits in fake)
            if self._mimic_weight:
                losses["mimic"] = _mean((student - teacher) ** 2 for teacher, student in features)
            weights = {"adversarial": self._adversarial_weight, "mimic": self._mimic_weight}
            total = torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()
            return self._add_task_loss({"total": self._feature_weight * total, **losses}, outputs)

        def discriminator_losses(batch: Batch) -> dict[str, Tensor]:
            real = self._discriminate(detached[id(batch)], _TEACHER)
            fake = self._discriminate(detached[id(batch)], _STUDENT)
            real_loss = _mean(F.softplus(-logits) for logits in real)
            fake_loss = _mean(F.softplus(logits) for logits in fake)
            return {
                "discriminator": real_loss + fake_loss,
                "D_teacher": _mean(map(torch.sigmoid, real)),
                "D_student_before": _mean(map(torch.sigmoid, fake)),
            }

        def after_update(batch: Batch) -> dict[str, Tensor]:
            fake = self._discriminate(detached[id(batch)], _STUDENT)
            return {"D_student_after": _mean(map(torch.sigmoid, fake))}

        # The student goes first, so that one forward pass of each model serves both updates.
        self.update(step, student_losses, self._student_layers)
        if self._discriminators:
            step.update(discriminator_losses, "d_optimizer")
            step.measure(after_update)

    def validation_scores(self, models: Models, batch: Batch) -> dict[str, Tensor]:
        scores = super().validation_scores(models, batch)
        if not self._pairs:
            return scores
        student = models.run(batch, layers=self._student_layers).features
        features = self._aligned_features(models, batch, student)
        return scores | {"feature_gap": _mean(feature_gap(*pair) for pair in features)}

    def _add_task_loss(self, losses: dict[str, Tensor], outputs: Outputs) -> dict[str, Tensor]:
        """Return `losses` with the weighted task loss added to "total", and the task's terms too.

        "total" stays the first key, since the first value is the one that is minimised.
        """
        if not self._task_weight:
            return losses
        task = task_losses(outputs)
        total = losses.get("total", 0) + self._task_weight * next(iter(task.values()))
        return {"total": total} | {k: v for k, v in (losses | task).items() if k != "total"}

    def _aligned_features(
        self, models: Models, batch: Batch, student: Sequence[Tensor]
    ) -> _Features:
        """Run the teacher, and align its features with the student's."""
        teacher = models.run(batch, "teacher", self._teacher_layers).features
        return [align(t, s) for align, t, s in zip(self._aligners, teacher, student, strict=True)]

    def _discriminate(self, features: _Features, side: int) -> list[Tensor]:
        """Run each discriminator on the teacher's (`side=_TEACHER`) or the student's features."""
        pairs = zip(self._discriminators, features, strict=True)
        return [discriminator(pair[side]) for discriminator, pair in pairs]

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


def _example_features(setup: Setup, slot: str, layers: Sequence[str]) -> list[Tensor]:
    try:
        return setup.run(setup.example, slot, layers).features
    except UserError as error:
        role = "teacher" if slot == "teacher" else "student"
        raise UserError(f"in the {role}, {error}", parameter="pairs") from None


def _format_shape(features: Tensor) -> str:
    return "×".join(map(str, features.shape[1:]))


def _mean(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([tensor.mean() for tensor in tensors]).mean()
