"""From a loss to new weights: scaling, clipping and the optimizers' steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from runner.config.config import Config
from runner.console import notice
from runner.errors import UserError
from runner.model.parallel import ParallelModel
from runner.optim.optimizer import ScheduledOptimizer
from runner.runtime.devices import Devices


class Updater:
    """`optimizers` are by slot: the model's, and then a strategy's. They share a loss scale."""

    def __init__(
        self,
        config: Config,
        network: ParallelModel,
        optimizers: Mapping[str, ScheduledOptimizer],
        devices: Devices,
    ) -> None:
        options = config.options
        self.optimizers, self._config, self._network = optimizers, config, network
        scales = options.fp16 or options.amp == "fp16"
        self._scaler = torch.amp.GradScaler(devices.main.type, options.fp16_scale, enabled=scales)
        self._scale = self._scaler.get_scale()  # kept, since reading it waits for the device
        obstacles = {
            "fp16 cannot scale": scales,
            "several processes cannot do in step": devices.world.size > 1,
            "a strategy with several optimizers cannot follow": len(optimizers) > 1,
        }
        for slot, each in optimizers.items():
            if each.reevaluates and (obstacle := next(filter(obstacles.get, obstacles), None)):
                raise UserError(
                    f"--{slot} {config[slot]}: it evaluates the loss several times in a step, "
                    f"which {obstacle}"
                )

    def rates(self) -> dict[str, float]:
        """As "lr", and as "d_lr" for --d_optimizer."""
        return {
            f"{slot.removesuffix('optimizer')}lr": o.rate for slot, o in self.optimizers.items()
        }

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()
        if self._network.fp32_copy:
            self._network.fp32_copy.take_gradients()

    def update(self, run_backward: Callable[[], torch.Tensor], slots: Sequence[str]) -> bool:
        """One step of these optimizers. False if the gradients overflowed.

        Args:
            run_backward: Calls `backward` once or more, and returns the whole loss.
        """
        if unknown := [slot for slot in slots if slot not in self.optimizers]:
            raise UserError(
                f"--strategy: it steps {unknown[0]}, which has been given nothing to train"
            )
        chosen = [self.optimizers[slot] for slot in slots]

        def compute_gradients() -> Any:
            for each in chosen:
                each.optimizer.zero_grad()
            loss = run_backward()
            for each in chosen:
                self._network.average_gradients(each.parameters.values())
                self._scaler.unscale_(each.optimizer)
                if limit := self._config.options.gradient_clip:
                    torch.nn.utils.clip_grad_norm_(each.parameters.values(), limit)
            return loss

        if chosen[0].reevaluates:
            chosen[0].optimizer.step(compute_gradients)
        else:
            compute_gradients()
            for each in chosen:
                self._scaler.step(each.optimizer)
            self._scaler.update()
        if self._network.fp32_copy and "optimizer" in slots:
            self._network.fp32_copy.update_model()
        before, self._scale = self._scale, self._scaler.get_scale()
        if self._scale < before:
            notice(f"The gradients overflowed: skipped a step, loss scale now {self._scale:g}")
            return False
        for each in chosen:
            each.schedule.count("step")
        return True

    def count_epoch(self) -> None:
        for each in self.optimizers.values():
            each.schedule.count("epoch")

    def validated(self, score: float) -> None:
        for each in self.optimizers.values():
            each.schedule.validated(score)

    def state_dict(self) -> dict[str, Any]:
        others = {slot: each.state_dict() for slot, each in self.optimizers.items()}
        return {**others.pop("optimizer"), "scaler": self._scaler.state_dict(), "others": others}

    def load_state_dict(
        self,
        state: dict[str, Any],
        changed: Collection[str],
        new_optimizer: bool,
        new_schedule: bool,
        anew: Sequence[str] = (),
    ) -> None:
        """Go on from `state`.

        Args:
            changed: The flags that have new values since.
            new_optimizer: Whether the model's starts over.
            new_schedule: Whether all schedules do.
            anew: How the names start of parameters that have been replaced.
        """
        if state["scaler"] and "fp16_scale" not in changed:
            self._scaler.load_state_dict(state["scaler"])
            self._scale = self._scaler.get_scale()
        stored = {"optimizer": state, **state.get("others", {})}
        for slot, each in self.optimizers.items():
            if slot in stored:
                each.load_state_dict(stored[slot], changed, new_optimizer, new_schedule, anew)
