"""Running a function as a subcommand: its signature is its command line."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from runner.cli.help_text import describe, print_help
from runner.components import signature
from runner.components.registry import builtin_plugins
from runner.components.signature import REQUIRED, Parameter
from runner.components.text import Words
from runner.config.options import PLUGIN_FLAGS, RunOptions
from runner.console import console
from runner.errors import UnknownFlag, UserError, nearest
from runner.introspection import signature_of


class CommandSignature:
    """Parses arguments for a function: required parameters are positional, the rest are flags."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        declared = signature_of(function).parameters
        self._takes_any_flag = any(p.kind is p.VAR_KEYWORD for p in declared.values())
        # A plugin's command gets --quiet like any other flag.
        self._is_built_in = function.__module__.partition(".")[0] in ("runner", *builtin_plugins)
        self.rest = signature.variadic_of(function)
        self.words: list[Parameter] = []
        self.flags: dict[str, Parameter] = {}
        for parameter in signature.parameters_of(function).values():
            own = declared.get(parameter.name)
            can_be_positional = own is not None and own.kind is not own.KEYWORD_ONLY
            is_word = parameter.default is REQUIRED or parameter.positional_only or self.rest
            if can_be_positional and is_word:
                self.words.append(parameter)
            elif parameter.type:
                self.flags[parameter.name] = parameter

    @property
    def usage(self) -> str:
        words = [
            p.name.upper() if p.default is REQUIRED else f"[{p.name.upper()}]" for p in self.words
        ]
        if self.rest:
            words.append(f"[{self.rest.name.upper()} ...]")
        if self.flags or self._takes_any_flag:
            words.append("[--flag [VALUE ...]] ...")
        return " ".join(["usage: runner", self.name, *words])

    def _show_help(self) -> None:
        words = [(p.name.upper(), p.help) for p in (*self.words, self.rest) if p]
        flags = [describe(flag, parameter) for flag, parameter in self.flags.items()]
        print_help(f"{self.usage}\n", [(signature.summary_of(self.function), words + flags)])

    def call(self, words: Sequence[str], flags: Mapping[str, Words]) -> Any:
        """Call the function with the parsed arguments, or show its help and return None."""
        if "help" in flags:
            return self._show_help()
        is_short = len(words) < sum(p.default is REQUIRED for p in self.words)
        if is_short and any(flags.values()):  # a flag has consumed the positional arguments
            raise UserError(f"{self.usage}; flags come last")
        keywords: dict[str, Any] = {}
        aliases = signature.aliases_of(self.function)
        for spelling, raw in flags.items():
            flag = aliases.get(spelling, spelling)
            if flag in self.flags:
                keywords[flag] = _read(f"--{flag}", self.flags[flag], raw)
            elif flag == "quiet" and self._takes_any_flag and self._is_built_in:
                console.is_quiet = _read("--quiet", signature.parameters_of(RunOptions)[flag], raw)
            elif self._takes_any_flag:  # passed on unparsed, since `runner.run` parses them
                keywords[flag] = raw
            elif flag not in PLUGIN_FLAGS:
                match = nearest(flag, self.flags)
                advice = f"did you mean --{match}?" if match else f"see runner {self.name} --help"
                raise UserError(f"--{flag}: no such flag; {advice}")
        for flag, parameter in self.flags.items():
            if parameter.default is REQUIRED and flag not in keywords:
                raise UserError(f"--{flag} is required by runner {self.name}")
        takers = list(self.words)
        if self.rest:
            takers += [self.rest] * len(words)
        if is_short or len(words) > len(takers):
            raise UserError(self.usage)
        pairs = zip(takers, words, strict=False)
        values = [_read(p.name.upper(), p, Words([word])) for p, word in pairs]
        with self.suggesting_own_flags(flags):
            return self.function(*values, **keywords)

    @contextmanager
    def suggesting_own_flags(self, given: Mapping[str, Words]) -> Iterator[None]:
        """Suggest this command's own flag if the block raises `UnknownFlag` for a typo of it."""
        try:
            yield
        except UnknownFlag as error:
            match = nearest(error.flag, [*self.flags, *error.known])
            if match in self.flags and error.flag in given:
                raise UserError(f"--{error.flag}: no such flag; did you mean --{match}?") from None
            raise


def _read(context: str, parameter: Parameter, raw: Words) -> Any:
    if parameter.type is None:
        raise UserError(f"{context}: this parameter cannot be set from the command line")
    return parameter.type.read_given(raw, context)
