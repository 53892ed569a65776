"""`runner list`: show every component with its task, source and summary."""

import inspect

from runner.cli.commands import SUMMARIES
from runner.components.discovery import source_of
from runner.components.lookup import name_for
from runner.components.registry import KINDS, Component, components, task_of
from runner.components.signature import summary_of
from runner.console import console, notice, section_width
from runner.errors import UserError


def list_components(*kinds: str) -> None:
    """Show components with their task and source. --plugin and --no_local_plugins work too.

    Args:
        kinds: Which to show, such as model, loss or dataset. By default all.
    """
    tables = {kind: _rows(kind) for kind in [*map(_as_kind, kinds)] or KINDS}
    rows = [row for table in tables.values() for row in table]
    widths = [max((len(row[column]) for row in rows), default=0) for column in range(3)]
    room = section_width()
    for kind, table in tables.items():
        with console.section(kind, timed=False):
            for *cells, summary in table:
                line = "  ".join([*map(str.ljust, cells, widths), summary]).rstrip()
                notice(f"{line[: room - 3]}..." if room and len(line) > room else line)
            if not table:
                notice("none")


def _as_kind(word: str) -> str:
    for kind in KINDS:
        if word.lower() in (kind, f"{kind}s", f"{kind}es", f"{kind[:-1]}ies"):
            return kind
    raise UserError(f"{word!r} is no kind of component; choose from {', '.join(KINDS)}")


def _rows(kind: str) -> list[tuple[str, str, str, str]]:
    rows = []
    if kind == "command":
        rows = [(name, "any", "runner", text) for name, text in SUMMARIES]
    by_plugin = list(dict.fromkeys(component.plugin for component in components(kind)))
    ordered = sorted(components(kind), key=lambda c: (by_plugin.index(c.plugin), c.name.lower()))
    return [*rows, *map(_row, ordered)]


def _row(component: Component) -> tuple[str, str, str, str]:
    task = component.name if component.kind == "task" else task_of(component)
    name = name_for(component, task or ("generic" if component.suits_any_task else None))
    factory = component.factory
    summary = summary_of(factory)
    if len(inspect.cleandoc(factory.__doc__ or "").split("\n\n")[0].splitlines()) > 1:
        summary = summary.partition(". ")[0].removesuffix(".") + "."  # keep the first sentence
    return name, task or "any", source_of(component), summary
