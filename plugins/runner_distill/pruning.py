"""Training under a mask."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from runner import (
    Batch,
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
    notice,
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

Sparsity = Annotated[float, Rule("a share from 0 to below 1", lambda share: 0 <= share < 1)]
Weight = Annotated[float, between(0, 1e9)]
#: The objective with its label, and further values to log.
_LossesOf = Callable[[Batch, Outputs], dict[str, Tensor]]


class Prune(Strategy):
    """The supervised step, with some of the kernels' and matrices' weights held at zero.

    Args:
        sparsity: Take out this share of them, by magnitude, as the run or the stage starts.
        per_layer: Take that share from each layer, rather than from all together.
        mask: Take out those that are zero in this file: one of `runner mask`, or a checkpoint.
        spare: Submodules or parameters to leave whole, by name or with * and ?.
        soft: Learn a gate for each weight. Those that end below one half are taken out.
        penalty: The weight in the loss of the gates' mean, which is what closes them.
        sharpness: The factor on the gates' logits at the stage's end. It is 1 until halfway.
    """

    state_family = "masks"
    slots: ClassVar[tuple[Slot, ...]] = (
        Slot("gate_optimizer", "optimizer", "How soft masks' gates are updated.", default="Adam"),
    )
    # One gate's share of the penalty is far below Adam's usual eps.
    slot_defaults: ClassVar[Mapping[str, Any]] = {
        "gate_optimizer_lr": 0.1,
        "gate_optimizer_eps": 1e-16,
    }

    def __init__(
        self,
        sparsity: Sparsity = 0.0,
        per_layer: bool = False,
        mask: Path | None = None,
        spare: tuple[str, ...] = (),
        soft: bool = False,
        penalty: Weight = 1.0,
        sharpness: Annotated[float, between(1, 1e6)] = 30.0,
    ) -> None:
        self._sparsity, self._per_layer, self._file, self._spared = sparsity, per_layer, mask, spare
        self._is_soft, self._penalty, self._sharpness = soft, penalty, sharpness
        self._weights: dict[str, Tensor] = {}
        self._from_file: Masks = {}
        self._masks: Masks = {}
        self._gates: Gates | None = None

    def set_up(self, setup: Setup) -> None:
        self._model = setup.model
        if self._sparsity or self._file or self._is_soft:
            self._weights = prunable_weights(setup.model, self._spared)
            self._from_file = read_masks(setup, setup.model, self._file, self._weights, "mask")
            self._settle({})
        if self._is_soft:
            self._gates = Gates(self._weights)
            setup.train("gates", self._gates, "gate_optimizer")

    def take_step(self, step: Step) -> None:
        if not (self._masks or self._gates):
            warn("--strategy Prune takes nothing out; give it --strategy_sparsity, _mask or _soft")
        self.update(step, lambda batch, outputs: task_losses(outputs))

    def update(self, step: Step, losses_of: _LossesOf, layers: Sequence[str] = ()) -> None:
        """One step of the model under its masks."""

        def pruned(batch: Batch) -> dict[str, Tensor]:
            gates = (
                self._gates(self._sharpness ** max(2 * step.fraction - 1, 0)) if self._gates else {}
            )
            factors = self._masks | {n: gate * self._masks.get(n, 1) for n, gate in gates.items()}
            weights = {name: self._weights[name] * factor for name, factor in factors.items()}
            losses = losses_of(batch, step.run(batch, layers=layers, weights=weights))
            if not gates:
                return losses
            sums = torch.stack([factors[name].sum() for name in gates])
            openness = sums.sum() / sum(map(torch.numel, gates.values()))
            total = next(iter(losses.values())) + self._penalty * openness
            terms = {label: loss for label, loss in losses.items() if label != "total"}
            return {"total": total, **terms, "gates": openness}

        step.update(pruned, "optimizer", *["gate_optimizer"] * self._is_soft)
        live = step.weights() if self._masks else {}
        for name, mask in self._masks.items():  # or momentum and decay would move them
            live[name].mul_(mask)
        sparsity = self._logged_sparsity()
        step.measure(lambda batch: sparsity)
        if self._gates and step.fraction == 1:
            notice(
                f"The sparsity ends at {sparsity['sparsity']:.1%}; a higher "
                "--strategy_penalty closes more gates"
            )

    def validation_scores(self, models: Models, batch: Batch) -> dict[str, Tensor]:
        return self._logged_sparsity()

    def best_among(self) -> int | None:
        """Or the least pruned weights would always win."""
        return sum(int((~mask).sum()) for mask in self._hard_masks().values()) or None

    def publish(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Scores and checkpoints are always those of hard masks."""
        owners = {weight: name for name, weight in self._weights.items()}
        masks, named = self._hard_masks(), self._model.named_parameters(remove_duplicate=False)
        return {
            name: weights[name] * masks[owners[weight]].to(weights[name].device)
            for name, weight in named
            if owners.get(weight) in masks
        }

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self._masks, "hard": self._hard_masks()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What has been taken out stays out, and counts towards a new sparsity."""
        earlier = state["masks" if self._is_soft else "hard"]
        if earlier:
            self._weights = prunable_weights(self._model, self._spared)
        earlier = {
            n: m.to(self._weights[n].device) for n, m in earlier.items() if n in self._weights
        }
        self._settle(earlier)

    def _settle(self, earlier: Masks) -> None:
        self._masks = _joined(earlier, self._from_file)
        if self._sparsity:
            self._masks = magnitude_masks(
                self._weights, self._sparsity, self._masks, self._per_layer
            )
        warn_of_empty_layers(self._masks)

    def _logged_sparsity(self) -> dict[str, Tensor]:
        masks = self._hard_masks()
        return {"sparsity": sparsity_of(masks, self._weights)} if masks else {}

    def _hard_masks(self) -> Masks:
        return _joined(self._masks, self._gates.hardened() if self._gates else {})


def task_losses(outputs: Outputs) -> dict[str, Tensor]:
    if not outputs.losses:
        raise UserError("--loss needs ground truth, and a training sample has none")
    return outputs.losses


def read_masks(
    setup: Setup, model: nn.Module, path: Path | None, weights: Mapping[str, Tensor], parameter: str
) -> Masks:
    if path is None:
        return {}
    try:
        stored = setup.read_weights(path)
    except UserError as error:
        raise UserError(str(error), parameter) from None
    try:
        return masks_from_state_dict(getattr(model, "translate_weights", dict)(stored), weights)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter) from None


def warn_of_empty_layers(masks: Masks) -> None:
    if empty := [name for name, mask in masks.items() if not mask.any()]:
        warn(f"the mask leaves nothing of {format_names(empty)}; see --strategy_spare")


def _joined(first: Masks, second: Masks) -> Masks:
    return first | {name: mask & first.get(name, mask) for name, mask in second.items()}
