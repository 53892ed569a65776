"""Building optimizers with their parameter groups, and saving and restoring their state."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from runner.callbacks.logger import log_statistic
from runner.config.config import Config
from runner.config.instantiate import build
from runner.console import notice, warn
from runner.errors import UserError
from runner.hooks import SchedulerHooks, hooks_of
from runner.introspection import signature_of
from runner.model.feature_hooks import name_matches
from runner.model.freezing import suggest_part
from runner.optim.scheduler import MAIN_OPTIMIZER, Scheduler, TrainingLength, scheduler_slot
from runner.runtime.devices import Devices

#: Marks the parameter group of biases and norms under --no_bias_decay.
NO_DECAY = "no_decay"
#: Marks the group of biases alone, which a scheduler asks for with `separates_biases`.
BIASES = "biases"
#: Holds a group's factor under --lr_scale. timm's schedulers would apply a key "lr_scale" again.
LR_FACTOR = "lr_factor"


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
        self._config, self._slot, self._model, self.parameters = config, slot, model, parameters
        self.optimizer: torch.optim.Optimizer = build(config, slot, params=self._parameter_groups())
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            owners = [module for module in model.modules() if [*module.parameters(recurse=False)]]
            if not all(getattr(module, "sparse", False) for module in owners):
                raise UserError(f"{self}: it needs sparse gradients, and the model's are dense")
        if any(LR_FACTOR in group for group in self.optimizer.param_groups):
            _scale_rates_in_steps(self.optimizer)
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
            if "lr_scale" in changed:  # The groups are numbered differently now.
                alike = (g for g in stored["param_groups"] if g.get(BIASES) == group.get(BIASES))
                earlier = next(alike, earlier)
            marks = (NO_DECAY, BIASES, LR_FACTOR)
            group.update({k: v for k, v in earlier.items() if k not in marks} | kept)
        self.optimizer.load_state_dict(merged)

    def _parameter_groups(self) -> list[Any]:
        """Split the parameters into groups for --no_bias_decay, the scheduler and --lr_scale."""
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
        if self._slot == MAIN_OPTIMIZER and config.options.lr_scale:
            return _split_by_factor(groups, self._lr_factors(config.options.lr_scale))
        return groups if len(groups) > 1 else parameters

    def _lr_factors(self, patterns: Mapping[str, float]) -> dict[nn.Parameter, float]:
        """Find the factor of each parameter that a pattern of --lr_scale matches."""
        named = {name.removeprefix("model."): each for name, each in self.parameters.items()}
        usual_name = {each: name for name, each in self._model.named_parameters()}
        for name, each in self._model.named_parameters(remove_duplicate=False):
            if usual_name[each] in named:  # A tied weight has several names.
                named[name] = named[usual_name[each]]
        factors: dict[nn.Parameter, float] = {}
        for pattern, factor in patterns.items():
            matched = [each for name, each in named.items() if name_matches(name, [pattern])]
            if not matched:
                advice = suggest_part(pattern, self._model)
                raise UserError(f"--lr_scale {pattern}: it matches no trained parameter; {advice}")
            factors |= dict.fromkeys(matched, factor)
        return factors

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


def _split_by_factor(
    groups: list[dict[str, Any]], factors: Mapping[nn.Parameter, float]
) -> list[dict[str, Any]]:
    split = []
    for group in groups:
        by_factor: dict[float, list[nn.Parameter]] = {}
        for parameter in group["params"]:
            by_factor.setdefault(factors.get(parameter, 1.0), []).append(parameter)
        split += [group | {"params": own, LR_FACTOR: factor} for factor, own in by_factor.items()]
    return split


def _scale_rates_in_steps(optimizer: torch.optim.Optimizer) -> None:
    """Multiply each group's rate by its factor, but only while the optimizer steps.

    Schedulers thus see the plain rate. Many set absolute ones, which would undo a factor.
    """
    plain: list[list[Any]] = []  # A stack, since a subclass's step may call its parent's.

    def scale(*_: Any) -> None:
        plain.append([group["lr"] for group in optimizer.param_groups])
        if len(plain) == 1:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * group[LR_FACTOR]

    def restore(*_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, plain.pop(), strict=True):
            group["lr"] = rate

    optimizer.register_step_pre_hook(scale)
    optimizer.register_step_post_hook(restore)


class Optimizers:
    """Holds the model's optimizer, any that a strategy adds, and their shared fp16 loss scale."""

    def __init__(
        self, config: Config, by_slot: Mapping[str, ScheduledOptimizer], devices: Devices
    ) -> None:
        options = config.options
        self.by_slot, self._lr_scale = by_slot, options.lr_scale or {}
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
        """Return the rates for the log: "lr", "d_lr" for --d_optimizer, and "lr/PATTERN"."""
        rates = {
            f"{slot.removesuffix(MAIN_OPTIMIZER)}lr": float(each.optimizer.param_groups[0]["lr"])
            for slot, each in self.by_slot.items()
        }
        return rates | {
            f"lr/{name}": rates["lr"] * factor for name, factor in self._lr_scale.items()
        }

    def update_scale(self) -> bool:
        """Adapt the loss scale after a step. Return False if an overflow had skipped the step."""
        if self.scaler.is_enabled():
            log_statistic("loss_scale", self._scale)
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
