"""One supervised training step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from runner.engine.parts import Parts
from runner.samples import Batch

Timer = Callable[[str], AbstractContextManager[Any]]


def take_step(
    parts: Parts, batches: list[Batch], timer: Timer = nullcontext
) -> tuple[dict[str, Any], list[Any]]:
    """One update from all of `batches`. Returns their mean losses, and their predictions."""
    network, updater, batching = parts.network, parts.updater, parts.feeds["training"].batching
    assert updater
    own_samples = sum(map(len, batches))
    evaluations: list[tuple[dict[str, Any], list[Any]]] = []

    def run_backward() -> torch.Tensor:
        means: dict[str, Any] = {}
        predictions = []
        for batch in batches:
            with network.accumulating(more_follow=batch is not batches[-1]):
                with timer("forward"):
                    losses, prediction = network(batch)
                # Its share of the step, times the number of processes that are then averaged.
                share = len(batch) * batching.world.size / batching.per_step
                with timer("backward"):
                    updater.backward(next(iter(losses.values())) * share)
            for label, loss in losses.items():
                means[label] = means.get(label, 0) + loss.detach() * (len(batch) / own_samples)
            predictions.append(prediction)
        evaluations.append((means, predictions))
        objective: torch.Tensor = next(iter(means.values()))
        return objective

    if updater.update(run_backward):
        for callback in parts.callbacks.values():
            if hasattr(callback, "weights_updated"):
                callback.weights_updated(network.weights())
    return evaluations[0]  # LBFGS evaluates again after moving the weights
