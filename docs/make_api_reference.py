"""Write docs/reference/api.md from the docstrings. `make docs` runs it.

It reads the source and imports none of it, so the page is the same on every version of Python.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import docstring_parser

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference" / "api.md"

INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `make docs`. Edit those, not this page. -->

The public names of `runner`, the hooks that a component may define, and the Python API for optical
flow. Any flag of the command is also a keyword:

```python
import runner

result = runner.run("flow/quickstart", total_steps=10, optimizer_lr=1e-3, save="work/first")
print(result.metrics["EPE"])
model = runner.load_model(result.best_checkpoint)
```

[The glossary](../architecture.md#glossary) explains our own words, such as slot and facts.
"""

#: The page's sections, each with the names that it describes. A bare name is one of `runner`.
SECTIONS = {
    "Running and loading": "run Result load_model load_predictor Predictor",
    "Components and flags": "register Pretrained Slot Choice Rule between at_least Url renamed",
    "Errors and messages": """
        UserError MissingData notice warn show_result ProgressBar format_names pluralize
        import_extra collect_warnings
    """,
    "Tasks": "Task Sample Batch Metric Writer Report SampleScores check_readable is_stream",
    "Calling a model": "call_model NamedOutputs split_outputs OnnxModel map_tensors tensors_in",
    "Strategies": "Strategy Step Setup Models Outputs Teacher name_matches",
    "Logging and callbacks": "log Callback RunInfo Pass Record",
    "Hooks": """
        hooks_of ComponentHooks ModelHooks LossHooks DatasetHooks MetricHooks SchedulerHooks
        StrategyHooks signature_of
    """,
    "Hooks of the vision tasks": """
        VisionDatasetHooks runner_flow.hooks.FlowModelHooks runner_flow.hooks.FlowLossHooks
        runner_flow.hooks.FlowDatasetHooks runner_detect.hooks.DetectionModelHooks
        runner_detect.hooks.DetectionDatasetHooks
    """,
    "Files": """
        read_text read_yaml atomic_write writing_to write_table RowCollector Lock locked_output
        list_folder
    """,
    "Images and classes": """
        read_image open_image write_image as_rgb ascii_label is_image_file list_images hash_split
        ValidationFraction ClassNames VisionTask ImageReader IntensityRange image_header ImageHeader
        read_exr image_names describe_contents
    """,
    "Videos and sequences of frames": """
        input_kind select_frames VideoFrames ImageFrames Frame VideoFile write_mp4 mp4_writer
        mp4_scale read_ahead threaded_map open_clip StackFrames
    """,
    "Several processes": "process_group World",
    "Figures": "image_grid draw_confusion_matrix new_figure save_figure",
    "Optical flow": "runner_flow.estimate_flow runner_flow.FlowEstimator runner_flow.Predictions",
    "Flow files": """
        runner_flow.formats.read_flow runner_flow.formats.write_flow runner_flow.formats.flow_size
        runner_flow.formats.read_frame runner_flow.formats.frame_size
        runner_flow.formats.write_image
    """,
}


class Undocumented(Exception):
    """A public name or member has no description."""


@dataclass(frozen=True)
class Source:
    """A parsed Python file."""

    text: str
    tree: ast.Module

    def code(self, node: ast.expr) -> str:
        """Return an expression as it is written, on one line."""
        lines = self.text.encode().splitlines()[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]  # columns count bytes
        return one_line(b" ".join(lines)[node.col_offset :].decode())

    def comment(self, node: ast.stmt) -> str:
        """Return the `#:` comment above a statement."""
        above = "\n".join(self.text.splitlines()[: node.lineno - 1]) + "\n"
        lines = re.search(r"(^ *#:.*\n)*\Z", above, re.MULTILINE)
        return one_line(lines[0].replace("#:", "")) if lines else ""

    def group(self, owner: ast.ClassDef, node: ast.stmt) -> str:
        """Return the title of the last `# --- Title` comment above a member of a class."""
        above = "\n".join(self.text.splitlines()[owner.lineno : node.lineno])
        titles = re.findall(r"^    # --- (.*)", above, re.MULTILINE)
        return titles[-1] if titles else ""


@cache
def read_module(module: str) -> Source:
    base = (ROOT / "plugins" if module.startswith("runner_") else ROOT).joinpath(*module.split("."))
    files = (base / "__init__.pyi", base / "__init__.py", base.with_suffix(".py"))
    text = next(file for file in files if file.exists()).read_text(encoding="utf-8")
    return Source(text, ast.parse(text))


def find(module: str, name: str) -> tuple[Source, ast.stmt]:
    """Find the statement that defines a module's name, following imports."""
    source = read_module(module)
    for node in reversed(source.tree.body):  # a function comes after its overloads
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    origin = f"{module}.{node.module}" if node.level else str(node.module)
                    return find(origin, alias.name)
        elif name_of(node) == name:
            return source, node
    raise LookupError(f"{module} has no {name}")


def name_of(node: ast.AST) -> str:
    """Return the name that a statement defines, or "" if it defines none."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return name_of(target)
    return ""


def one_line(text: str) -> str:
    return " ".join(text.split())


def decorators(source: Source, node: ast.stmt) -> list[str]:
    return [source.code(each).rpartition(".")[2] for each in getattr(node, "decorator_list", [])]


def parameters(source: Source, function: ast.FunctionDef) -> list[str]:
    """List a function's parameters as they are written, without `self` and `cls`."""

    def written(parameter: ast.arg, default: ast.expr | None = None) -> str:
        text = parameter.arg
        if parameter.annotation:
            text += f": {source.code(parameter.annotation)}"
        return f"{text} = {source.code(default)}" if default else text

    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    found = list(map(written, positional, defaults))
    if args.posonlyargs:
        found.insert(len(args.posonlyargs), "/")
    if args.vararg:
        found.append(f"*{written(args.vararg)}")
    elif args.kwonlyargs:
        found.append("*")
    found += map(written, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        found.append(f"**{written(args.kwarg)}")
    return [each for each in found if each not in ("self", "cls")]


def signature(source: Source, node: ast.stmt, name: str) -> str:
    """Return how a function is called, or an attribute's type and default."""
    match node:
        case ast.FunctionDef():
            returns = source.code(node.returns) if node.returns else "None"
            if {"property", "cached_property"} & set(decorators(source, node)):
                return f"{name}: {returns}"
            call = f"{name}({', '.join(parameters(source, node))})"
            if "contextmanager" in decorators(source, node):
                yielded = returns.removeprefix("Iterator[").removesuffix("]")
                return f"with {call} as {yielded}"
            return call if returns == "None" else f"{call} -> {returns}"
        case ast.AnnAssign(target=ast.Name(), annotation=annotation, value=value):
            kind = re.sub(r"^ClassVar\[(.*)\]$", r"\1", source.code(annotation))
            default = source.code(value) if value else ""
            default = re.sub(
                r"^(MappingProxyType\(\{\}\)|field\(default_factory=dict.*)$", "{}", default
            )
            return f"{name}: {kind} = {default}" if default else f"{name}: {kind}"
    return name


def describe(source: Source, node: ast.stmt) -> tuple[list[str], dict[str, str]]:
    """Return the paragraphs of a docstring or `#:` comment, and its Args and Attributes by name."""
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        comment = source.comment(node)
        return [comment] if comment else [], {}
    style = docstring_parser.DocstringStyle.GOOGLE
    parsed = docstring_parser.parse(ast.get_docstring(node) or "", style)
    paragraphs = [parsed.short_description or "", *(parsed.long_description or "").split("\n\n")]
    args = {each.arg_name: one_line(each.description or "") for each in parsed.params}
    return [one_line(each) for each in paragraphs if each.strip()], args


def members(source: Source, owner: ast.ClassDef) -> dict[str, ast.stmt]:
    """Find a class's public methods and attributes, including those that `__init__` sets."""
    found: dict[str, ast.stmt] = {}
    for node in owner.body:
        if name_of(node) == "__init__":
            for statement in ast.walk(node):
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    for name in attributes_set(statement):
                        found.setdefault(name, statement)
        else:
            found.setdefault(name_of(node), node)  # the first is a property's getter
    return {n: node for n, node in found.items() if n == "__call__" or n[:1] not in ("", "_")}


def attributes_set(node: ast.Assign | ast.AnnAssign) -> list[str]:
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    return [name_of(each) for each in targets if isinstance(each, ast.Attribute)]


def public_bases(owner: ast.ClassDef) -> list[str]:
    return [name_of(base) for base in owner.bases if name_of(base) in core_names()]


def class_members(source: Source, owner: ast.ClassDef, args: dict[str, str]) -> Iterator[str]:
    """Yield a list item for each member of a class, and a heading for each group of them."""
    inherited = set()
    for base in public_bases(owner):
        inherited |= members(*find("runner", base)).keys()
    found, group = members(source, owner), ""
    for name, text in args.items():
        if name not in found:
            yield f"- `{name}`: {text}"
    for name, node in found.items():
        paragraphs, own_args = describe(source, node)
        text = " ".join(paragraphs) or args.get(name)
        if not text and name in inherited:
            continue
        if not text:
            raise Undocumented(f"{owner.name}.{name} needs a docstring, #: comment or Args line")
        if source.group(owner, node) != group:
            group = source.group(owner, node)
            yield f"\n#### {group}\n"
        note = " (class method)" if "classmethod" in decorators(source, node) else ""
        yield f"- `{signature(source, node, name)}`{note}: {text}"
        yield from (f"  - `{arg}`: {description}" for arg, description in own_args.items())


def entry(full_name: str) -> str:
    """Return the Markdown for one public name, such as "runner.Task"."""
    module, _, name = full_name.rpartition(".")
    source, node = find(module, name)
    paragraphs, args = describe(source, node)
    if not paragraphs:
        raise Undocumented(f"{full_name} needs a docstring or a #: comment")
    call, items = "", [f"- `{arg}`: {text}" for arg, text in args.items()]
    if isinstance(node, ast.ClassDef):
        for each in node.body:
            if isinstance(each, ast.FunctionDef) and each.name in ("__init__", "__new__"):
                call = f"{name}({', '.join(parameters(source, each))})"
        for base in public_bases(node):
            paragraphs.append(f"It also has the members of [`{base}`](#runner{base.lower()}).")
        items = list(class_members(source, node, args))
    elif isinstance(node, ast.FunctionDef):
        call = signature(source, node, name)
    blocks = [f"### `{full_name}`", call and f"`{call}`", *paragraphs, "\n".join(items).strip()]
    return "\n\n".join(block for block in blocks if block)


def core_names() -> list[str]:
    """List the names that runner/__init__.pyi exports."""
    imports = [node for node in read_module("runner").tree.body if isinstance(node, ast.ImportFrom)]
    return [alias.name for node in imports for alias in node.names]


def old_names() -> str:
    _, node = find("runner.compat", "OLD_NAMES")
    assert isinstance(node, ast.Assign)
    names = ast.literal_eval(node.value)
    rows = [f"| `runner.{old}` | `runner.{new}` |" for old, new in names.items()]
    table = "\n".join(["| old name | current name |", "| --- | --- |", *rows])
    return f"## Old names\n\nThese names of earlier releases still work.\n\n{table}"


def make_page() -> str:
    """Return the text of the page. Raise `Undocumented` if it would lack a name or a member."""
    if missing := set(core_names()) - set(" ".join(SECTIONS.values()).split()):
        raise Undocumented(f"add {sorted(missing)} to SECTIONS in docs/{Path(__file__).name}")
    titles = [*SECTIONS, "Old names"]
    contents = "\n".join(f"- [{title}](#{title.lower().replace(' ', '-')})" for title in titles)
    blocks = [INTRODUCTION.strip(), contents]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        blocks += [entry(name if "." in name else f"runner.{name}") for name in names.split()]
    return "\n\n".join([*blocks, old_names()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(make_page(), encoding="utf-8")
