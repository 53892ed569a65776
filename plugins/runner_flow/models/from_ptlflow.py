"""`--model ptlflow`: an adapter for the models of ptlflow (Morimitsu), an optional library."""

import io
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from difflib import get_close_matches
from itertools import takewhile
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runner import Pretrained, UserError, signature_of

#: What ptlflow restores from a checkpoint besides the weights. Some models' flow depends on it.
_RESTORED = ("train_size", "train_avg_length", "extra_params")
_STATE_KEY, _STATE_BYTES = "_extra_state", 4096
#: The weights that suit general footage, the best first. ptlflow itself has no default.
_GENERAL_WEIGHTS = ("mixed", "mix", "tskh", "tar-c-t-tskh", "sintel", "things")
#: The models that need more than a pair.
_EARLIER_FRAMES = {"memfof": 1, "videoflow_bof": 1, "videoflow_mof": 1, "streamflow": 2}


class PTLFlow(nn.Module):
    """Any model of the ptlflow library, which must be installed.

    Further flags, such as --model_iters, go to that model's constructor.

    Args:
        name: ptlflow's name of the model, such as rapidflow.
    """

    size_multiple = 1  # Each model pads or resizes in its own way.
    loss_defaults: ClassVar[Mapping[str, Any]] = {"loss": None}

    def __init__(self, name: str, **arguments: Any) -> None:
        super().__init__()
        self.earlier_frames = _EARLIER_FRAMES.get(name, 0)
        model_class = _model_class(name)
        defaults = _defaults_of(model_class)
        if argument := next((key for key in arguments if key not in defaults), None):
            raise UserError(f"{name} has no such parameter{_advice(argument, defaults)}", argument)
        # ptlflow's own parser turns tuples into lists, and some models write into them.
        given = {key: v for key, v in defaults.items() if type(v) is tuple} | arguments
        self.model = model_class(
            **{k: list(v) if type(v) is tuple else v for k, v in given.items()}
        )

    def forward(
        self, frames: Tensor, target: Tensor | None = None, valid: Tensor | None = None
    ) -> Tensor | dict[str, Tensor]:
        """Return the flow, and with a `target` the model's own loss too."""
        inputs: dict[str, Any] = {
            "images": frames.transpose(1, 2).flip(2).contiguous() / 255,  # B×T×3×H×W, in BGR
            "meta": {"is_seq_start": True},  # or MemFlow would remember the pairs before
        }
        if self.earlier_frames:
            target = None  # Their losses need the flows of all frames.
        if target is not None:
            known = torch.ones_like(target[:, 0]) if valid is None else valid.float()
            inputs |= {"flows": target[:, None].float(), "valids": known[:, None, None]}
        outputs = self.model(inputs)
        flow: Tensor = outputs["flows"][:, -1]
        if target is None or self.model.loss_fn is None:
            return flow
        loss = self.model.loss_fn(outputs, inputs)
        return {"flow": flow, "loss": loss["loss"] if isinstance(loss, Mapping) else loss}

    @staticmethod
    def pretrained_for(flags: Mapping[str, Any]) -> dict[str, Pretrained]:
        """Return the checkpoints that ptlflow lists for `--model_name`."""
        if "name" not in flags:
            raise UserError("it is required by ptlflow", parameter="name")
        urls = getattr(_model_class(flags["name"]), "pretrained_checkpoints", {})
        licence = "the model's own, which may forbid commercial use; see ptlflow's documentation"
        found = {
            name: Pretrained(url, checksum[1], licence)
            for name, url in urls.items()
            if (checksum := re.search(r"-([0-9a-f]{8,})\.\w+$", url))  # torch.hub's convention
        }
        return {name: found[name] for name in (*_GENERAL_WEIGHTS, *found) if name in found}

    def translate_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Rename the keys of a ptlflow checkpoint to this adapter's."""
        if _STATE_KEY in weights:
            return weights
        renamed = {f"model.{key}": tensor for key, tensor in weights.items()}
        return renamed | {_STATE_KEY: self.get_extra_state()}

    def load_hyper_parameters(self, values: Mapping[str, Any]) -> None:
        """Restore those of a ptlflow checkpoint's settings that ptlflow does."""
        for name in values.keys() & _RESTORED:
            setattr(self.model, name, values[name])

    def get_extra_state(self) -> Tensor:
        """Keep those settings in the state dict, as JSON in a tensor, which safetensors needs."""
        values = {name: getattr(self.model, name) for name in _RESTORED}
        text = json.dumps(values, default=lambda array: array.tolist()).encode()
        return torch.tensor(list(text.ljust(_STATE_BYTES)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.load_hyper_parameters(json.loads(bytes(state.tolist())))


def _model_class(name: str) -> Any:
    library = _import_ptlflow()
    names = library.get_model_names()
    if name not in names:
        raise UserError(f"ptlflow has no model {name}{_advice(name, names)}", parameter="name")
    return library.get_model_reference(name)


def _defaults_of(model_class: type) -> dict[str, Any]:
    """Return a constructor's defaults, with those of the parents that its `**kwargs` reach."""
    defaults: dict[str, Any] = {}
    for base in takewhile(lambda each: each.__name__ != "BaseModel", model_class.__mro__):
        parameters = signature_of(base).parameters.values()
        named = {each.name: each.default for each in parameters if each.kind != each.VAR_KEYWORD}
        defaults = named | defaults
        if len(named) == len(parameters):
            break
    return defaults


def _advice(word: str, known: Any) -> str:
    close = get_close_matches(word[:100].lower(), list(known), 1)
    return f"; did you mean {close[0]}?" if close else f"; it has {', '.join(known)}"


def _import_ptlflow() -> Any:
    try:
        # It prints a line for each optional extension that is missing.
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            import ptlflow
    except ImportError as error:
        raise UserError(f"this needs ptlflow ({error}); run `pip install ptlflow`") from None
    return ptlflow
