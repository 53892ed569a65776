"""Building optimizers with their parameter groups, and saving and restoring their state."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from runner.config.config import Config
from runner.config.instantiate import build
from runner.console import notice, warn
from runner.errors import UserError
from runner.hooks import SchedulerHooks, hooks_of
from runner.introspection import signature_of
from runner.optim.scheduler import MAIN_OPTIMIZER, Scheduler, TrainingLength, scheduler_slot
from runner.runtime.devices import Devices

#: Marks the parameter group of biases and norms under --no_bias_decay.
NO_DECAY = "no_decay"
#: Marks the group of biases alone, which a scheduler asks for with `separates_biases`.
BIASES = "biases"


class ScheduledOptimizer:
    """A torch optimizer, with its scheduler and the names of its parameters.

    Args:
        slot: "optimizer" for the model's, or a strategy's slot such as "d_optimizer".
        model: The run's model.
        parameters: What it trains, by name.
        length: How long the schedule is.
        higher_is_better: The direction of the validation score, for a plateau scheduler.
    """

    def __init__(
        self,
        config: Config,
        slot: str,
        model: nn.Module,
        parameters: Mapping[str, nn.Parameter],
        length: TrainingLength,
        higher_is_better: bool,
    ) -> None:
        if not parameters:
            culprit = "--freeze" if config.options.freeze else f"--model {config['model']}"
            raise UserError(f"{culprit}: there are no parameters to train")
        self._config, self._slot, self.parameters = config, slot, parameters
        self.optimizer: torch.optim.Optimizer = build(config, slot, params=self._parameter_groups())
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            owners = [module for module in model.modules() if [*module.parameters(recurse=False)]]
            if not all(getattr(module, "sparse", False) for module in owners):
                raise UserError(f"{self}: it needs sparse gradients, and the model's are dense")
        self._dry_run()
        self.scheduler = Scheduler(config, slot, self.optimizer, length, higher_is_better)
        closure = signature_of(self.optimizer.step).parameters.get("closure")
        #: Whether it evaluates the loss several times in a step, as LBFGS does.
        self.needs_closure = closure is not None and closure.default is closure.empty

    def __str__(self) -> str:
        return f"--{self._slot} {self._config[self._slot]}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "names": self._parameter_names(),
            "schedule": self.scheduler.state_dict(),
        }

    def load_optimizer_state(
        self, state: Mapping[str, Any], changed: Collection[str], replaced: Sequence[str]
    ) -> None:
        """Restore the optimizer by parameter name, so that other ones may be frozen than before.

        Args:
            changed: The flags that have new values. These win over the stored settings.
            replaced: The name prefixes of parameters that are new, and so get no state.
        """
        stored, merged = state["optimizer"], self.optimizer.state_dict()
        old_names = ["" if name.startswith(tuple(replaced)) else name for name in state["names"]]
        names = self._parameter_names()
        by_name = {old_names[number]: entry for number, entry in stored["state"].items()}
        settings = self._config.slot_settings(self._slot)
        new_settings = [settings[flag].parameter.name for flag in changed if flag in settings]
        # A flag such as amsgrad needs more state, and LBFGS has one state for all parameters.
        needed = self._dry_run() if new_settings else set()
        lacks_state = any(needed - entry.keys() for entry in by_name.values())
        if lacks_state or (self.needs_closure and old_names != names):
            notice("The optimizer's state does not fit its new settings, and starts anew")
        else:
            for number, name in enumerate(names):
                if name in by_name:  # copied, or the checkpoint's file would stay mapped
                    merged["state"][number] = copy.deepcopy(by_name[name])
        for number, group in enumerate(merged["param_groups"]):
            kept = {k: group[k] for k in ("params", "weight_decay", *new_settings) if k in group}
            earlier = stored["param_groups"][min(number, len(stored["param_groups"]) - 1)]
            group.update({k: v for k, v in earlier.items() if k not in (NO_DECAY, BIASES)} | kept)
        self.optimizer.load_state_dict(merged)

    def _parameter_groups(self) -> list[Any]:
        """Split the parameters into groups for --no_bias_decay and for the scheduler's hook."""
        config, parameters = self._config, list(self.parameters.values())
        groups: list[dict[str, Any]] = [{"params": parameters}]
        if config.options.no_bias_decay and self._slot == MAIN_OPTIMIZER:
            if config.choice(MAIN_OPTIMIZER).parameters.get("weight_decay"):
                weights = [parameter for parameter in parameters if parameter.ndim > 1]
                others = [parameter for parameter in parameters if parameter.ndim <= 1]
                groups = [
                    {"params": weights},
                    {"params": others, "weight_decay": 0.0, NO_DECAY: True},
                ]
            else:
                warn(f"--no_bias_decay has no effect, since {self} has no weight decay in this run")
        scheduler = config.factories.get(scheduler_slot(config, self._slot))
        if hooks_of(scheduler, SchedulerHooks).separates_biases:
            biases = {p for name, p in self.parameters.items() if name.endswith(".bias")}
            last = groups.pop()
            both = last["params"]
            groups.append(last | {"params": [p for p in both if p not in biases]})
            groups.append(last | {"params": [p for p in both if p in biases], BIASES: True})
        return groups if len(groups) > 1 else parameters

    def _parameter_names(self) -> list[str]:
        """List the parameters' names in the order in which the optimizer's state numbers them."""
        name_of = {parameter: name for name, parameter in self.parameters.items()}
        return [name_of[p] for group in self.optimizer.param_groups for p in group["params"]]

    def _dry_run(self) -> set[str]:
        """Step a second optimizer on a toy parameter, and return the keys of its state.

        torch's optimizers check many settings only at their first step. Other optimizers are not
        tried, since they may need more than a toy.
        """
        factory = self._config.factories[self._slot]
        if not factory.__module__.startswith("torch.optim") or factory is torch.optim.SparseAdam:
            return set()
        toy = nn.Parameter(torch.ones(2, 2, device=next(iter(self.parameters.values())).device))
        optimizer = build(self._config, self._slot, params=[toy])

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            loss = toy.square().sum()
            loss.backward()
            return loss

        try:
            optimizer.step(closure)
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise UserError(f"{self}: its step fails: {error}") from None
        return set(optimizer.state[toy])


class Optimizers:
    """Holds the model's optimizer, any that a strategy adds, and their shared fp16 loss scale."""

    def __init__(
        self, config: Config, by_slot: Mapping[str, ScheduledOptimizer], devices: Devices
    ) -> None:
        options = config.options
        self.by_slot = by_slot
        self.schedulers = [each.scheduler for each in by_slot.values()]
        is_fp16 = options.fp16 or options.amp == "fp16"
        self.scaler = torch.amp.GradScaler(devices.main.type, options.fp16_scale, enabled=is_fp16)
        self._scale = self.scaler.get_scale()  # kept, since reading it waits for the device
        for each in by_slot.values():
            if each.needs_closure and is_fp16:
                raise UserError(f"{each} is not supported with fp16")
            if each.needs_closure and devices.world.size > 1:
                raise UserError(f"{each} is not supported in distributed training")
            if each.needs_closure and len(by_slot) > 1:
                raise UserError(f"{each} is not supported in a strategy with several optimizers")

    def learning_rates(self) -> dict[str, float]:
        """Return the rates for the log: "lr" for the model's, and "d_lr" for --d_optimizer."""
        return {
            f"{slot.removesuffix(MAIN_OPTIMIZER)}lr": float(each.optimizer.param_groups[0]["lr"])
            for slot, each in self.by_slot.items()
        }

    def update_scale(self) -> bool:
        """Adapt the loss scale after a step. Return False if an overflow had skipped the step."""
        self.scaler.update()
        before, self._scale = self._scale, self.scaler.get_scale()
        if self._scale < before:
            notice(f"The gradients overflowed: skipped a step, loss scale now {self._scale:g}")
            return False
        return True

    def state_dict(self) -> dict[str, Any]:
        others = {slot: each.state_dict() for slot, each in self.by_slot.items()}
        return {**others.pop(MAIN_OPTIMIZER), "scaler": self.scaler.state_dict(), "others": others}

    def load_state_dict(
        self,
        state: dict[str, Any],
        changed: Collection[str],
        new_optimizer: bool,
        new_schedule: bool,
        replaced: Sequence[str],
    ) -> None:
        """Restore what `state_dict` returned.

        Args:
            changed: The flags that have new values since it was saved.
            new_optimizer: Whether the model's optimizer starts from scratch.
            new_schedule: Whether all schedulers do.
            replaced: The name prefixes of parameters that are new.
        """
        if state["scaler"] and "fp16_scale" not in changed:
            self.scaler.load_state_dict(state["scaler"])
            self._scale = self.scaler.get_scale()
        stored = {MAIN_OPTIMIZER: state, **state.get("others", {})}
        for slot, each in self.by_slot.items():
            if slot not in stored:
                continue
            if not (slot in changed or (slot == MAIN_OPTIMIZER and new_optimizer)):
                each.load_optimizer_state(stored[slot], changed, replaced)
            if new_schedule:
                each.scheduler.reset()
            else:
                each.scheduler.load_state_dict(stored[slot]["schedule"], changed)
