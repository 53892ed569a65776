"""The Prune strategy: training with hard or soft pruning masks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from runner import (
    Batch,
    ModelHooks,
    Models,
    Outputs,
    Rule,
    Setup,
    Slot,
    Step,
    Strategy,
    UserError,
    between,
    format_names,
    hooks_of,
    notice,
    renamed,
    warn,
)
from runner_distill.masks import (
    Gates,
    Masks,
    magnitude_masks,
    masks_from_state_dict,
    prunable_weights,
    sparsity_of,
)

Sparsity = Annotated[
    float, Rule("a fraction from 0 to below 1", lambda fraction: 0 <= fraction < 1)
]
Weight = Annotated[float, between(0, 1e9)]
#: A function that returns losses by name. The first is minimised, and all are logged.
_ComputeLosses = Callable[[Batch, Outputs], dict[str, Tensor]]


@renamed(spare="exclude")
class Prune(Strategy):
    """Supervised training with unstructured pruning: some weights are held at zero.

    Only kernels and matrices are pruned.

    Args:
        sparsity: Prune this fraction of the weights by magnitude when the run or stage starts.
        per_layer: Prune that fraction of each layer, rather than globally.
        mask: Prune the weights that are zero in this file: from `runner mask`, or a checkpoint.
        exclude: Submodules or parameters not to prune, by name or with * and ?.
        soft: Learn a gate for each weight, and prune those whose gate ends below 0.5.
        penalty: With soft masks, the loss weight of the mean gate value. Higher values prune more.
        sharpness: With soft masks, the final factor on the gates' logits. The factor grows from 1
            to this value over the second half of the stage.
        target_sparsity: Learn soft masks that end at this sparsity. The penalty is then not used.
    """

    state_family = "masks"
    slots: ClassVar[tuple[Slot, ...]] = (
        Slot(
            "gate_optimizer", "optimizer", "The optimizer of the soft masks' gates.", default="Adam"
        ),
    )
    # The penalty's gradient for one gate is far below Adam's usual eps.
    slot_defaults: ClassVar[Mapping[str, Any]] = {
        "gate_optimizer_lr": 0.1,
        "gate_optimizer_eps": 1e-16,
    }

    def __init__(
        self,
        sparsity: Sparsity = 0.0,
        per_layer: bool = False,
        mask: Path | None = None,
        exclude: tuple[str, ...] = (),
        soft: bool = False,
        penalty: Weight = 1.0,
        sharpness: Annotated[float, between(1, 1e6)] = 30.0,
        target_sparsity: Sparsity = 0.0,
    ) -> None:
        if target_sparsity and sparsity > target_sparsity:
            raise UserError(f"it is below --strategy_sparsity {sparsity}", "target_sparsity")
        if target_sparsity and penalty != 1:
            warn("--strategy_penalty has no effect with --strategy_target_sparsity")
        self._sparsity, self._per_layer = sparsity, per_layer
        self._mask_file, self._exclude = mask, exclude
        self._is_soft, self._sharpness = soft or bool(target_sparsity), sharpness
        self._penalty = 0 if target_sparsity else penalty
        #: The sparsity that the gates are to reach, and the one that they have been set to so far.
        self._target, self._reached = target_sparsity, 0.0
        self._weights: dict[str, Tensor] = {}
        self._file_masks: Masks = {}
        self._masks: Masks = {}
        self._gates: Gates | None = None

    def set_up(self, setup: Setup) -> None:
        self._model = setup.model
        if self._sparsity or self._mask_file or self._is_soft:
            self._weights = prunable_weights(setup.model, self._exclude)
            self._file_masks = read_masks(
                setup, setup.model, self._mask_file, self._weights, "mask"
            )
            self._update_masks({})
        if self._is_soft:
            self._gates = Gates(self._weights)
            setup.train("gates", self._gates, "gate_optimizer")
            if self._target:
                self._gates.rank_by_magnitude(self._weights)
                self._gates.shift_to(0, self._masks, self._per_layer)

    def take_step(self, step: Step) -> None:
        if not (self._masks or self._gates):
            warn("--strategy Prune prunes nothing; give it --strategy_sparsity, _mask or _soft")
        self.update(step, lambda batch, outputs: task_losses(outputs))

    def update(
        self,
        step: Step,
        losses_of: _ComputeLosses,
        layers: Sequence[str] = (),
        targets_of: Callable[[Batch], dict[str, Any]] | None = None,
    ) -> None:
        """Take one optimizer step on the first loss from `losses_of`, with the masks applied.

        `layers` names the layers whose outputs `losses_of` gets in `outputs.features`.
        `targets_of` returns a batch's `targets` for `step.run`.
        """

        def masked_losses(batch: Batch) -> dict[str, Tensor]:
            gates = {}
            if self._gates:
                gates = self._gates(self._sharpness ** max(2 * step.fraction - 1, 0))
            factors = self._masks | {n: gate * self._masks.get(n, 1) for n, gate in gates.items()}
            weights = {name: self._weights[name] * factor for name, factor in factors.items()}
            targets = targets_of(batch) if targets_of else None
            losses = losses_of(
                batch, step.run(batch, layers=layers, weights=weights, targets=targets)
            )
            if not gates:
                return losses
            sums = torch.stack([factors[name].sum() for name in gates])
            mean_gate = sums.sum() / sum(map(torch.numel, gates.values()))
            total = next(iter(losses.values())) + self._penalty * mean_gate
            terms = {label: loss for label, loss in losses.items() if label != "total"}
            return {"total": total, **terms, "gates": mean_gate}

        optimizers = ["optimizer", "gate_optimizer"] if self._is_soft else ["optimizer"]
        step.update(masked_losses, *optimizers)
        if self._masks:  # momentum and weight decay can move pruned weights away from zero
            weights = step.weights()
            for name, mask in self._masks.items():
                weights[name].mul_(mask)
        if self._gates and self._target:
            # The cubic schedule of Zhu and Gupta (2017), over the first half of the stage.
            due = self._target * (1 - max(1 - 2 * step.fraction, 0) ** 3)
            self._reached = min(max(self._reached, due), self._target)
            self._gates.shift_to(self._reached, self._masks, self._per_layer)
        sparsity = self._logged_sparsity()
        step.measure(lambda batch: sparsity)
        if self._gates and not self._target and step.fraction == 1:
            notice(
                f"The sparsity ends at {sparsity['sparsity']:.1%}; a higher "
                "--strategy_penalty closes more gates, and --strategy_target_sparsity sets it"
            )

    def validation_scores(self, models: Models, batch: Batch) -> dict[str, Tensor]:
        return self._logged_sparsity()

    def best_among(self) -> int | None:
        """Return the number of pruned weights, or None. The best score is reset when it changes.

        Without the reset, the least pruned checkpoint would always stay the best.
        """
        return sum(int((~mask).sum()) for mask in self._hard_masks().values()) or None

    def publish(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the pruned weights to validate and save. Soft gates are rounded to 0 or 1."""
        masks = self._hard_masks()
        mask_of = {weight: masks[name] for name, weight in self._weights.items() if name in masks}
        # A tied weight has several names, and each of them needs the mask.
        return {
            name: weights[name] * mask_of[weight].to(weights[name].device)
            for name, weight in self._model.named_parameters(remove_duplicate=False)
            if weight in mask_of
        }

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self._masks, "hard": self._hard_masks(), "reached": self._reached}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the masks. Pruned weights stay pruned, and count towards a new sparsity."""
        previous = state["masks" if self._is_soft else "hard"]
        if previous:
            self._weights = prunable_weights(self._model, self._exclude)
        previous = {
            name: mask.to(self._weights[name].device)
            for name, mask in previous.items()
            if name in self._weights
        }
        self._update_masks(previous)
        self._reached = state.get("reached", 0.0)
        if self._target and state["hard"] and not self._reached:  # pruned without a target so far
            self._reached = float(sparsity_of(state["hard"], self._weights))

    def _update_masks(self, previous: Masks) -> None:
        self._masks = _intersect(previous, self._file_masks)
        if self._sparsity:
            self._masks = magnitude_masks(
                self._weights, self._sparsity, self._masks, self._per_layer
            )
        warn_of_empty_layers(self._masks)

    def _logged_sparsity(self) -> dict[str, Tensor]:
        masks = self._hard_masks()
        return {"sparsity": sparsity_of(masks, self._weights)} if masks else {}

    def _hard_masks(self) -> Masks:
        return _intersect(self._masks, self._gates.hard_masks() if self._gates else {})


def task_losses(outputs: Outputs) -> dict[str, Tensor]:
    """Return the values of --loss, or raise `UserError` if the batch has no ground truth."""
    if not outputs.losses:
        raise UserError("--loss needs ground truth, and a training sample has none")
    return outputs.losses


def read_masks(
    setup: Setup, model: nn.Module, path: Path | None, weights: Mapping[str, Tensor], parameter: str
) -> Masks:
    """Read masks for `weights` from `path`, if given. `parameter` is the flag to name in errors."""
    if path is None:
        return {}
    try:
        stored = setup.read_weights(path)
    except UserError as error:
        raise UserError(str(error), parameter) from None
    try:
        translated = hooks_of(model, ModelHooks).translate_weights(stored)
        return masks_from_state_dict(translated, weights)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter) from None


def warn_of_empty_layers(masks: Masks) -> None:
    """Warn if the masks prune every weight of a layer."""
    if empty := [name for name, mask in masks.items() if not mask.any()]:
        warn(f"the mask prunes all of {format_names(empty)}; see --strategy_exclude")


def _intersect(first: Masks, second: Masks) -> Masks:
    return first | {name: mask & first.get(name, mask) for name, mask in second.items()}
