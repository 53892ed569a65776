"""Reading parameters, defaults and help from a constructor."""

import sys
from dataclasses import dataclass, field

import pytest
from torch import nn

import runner
from runner.components.signature import REQUIRED, parameters_of, summary_of
from runner.components.text import Words


class Parent:
    """A parent.

    Args:
        width: How wide. (default: 8)
        depth: How deep, as in :class:`Deep`.
    """

    def __init__(self, channels, width: int = 8, depth=2, *, fixed: bool = False): ...


class Child(Parent):
    """A child that fills in
    some of its parent's parameters.

    More text.
    """

    def __init__(self, rate: "float", *, broken: "Missing" = 1.5, **rest):  # noqa: F821
        """
        Parameters
        ----------
        rate : float
            How fast.
        """
        super().__init__(3, fixed=True, **rest)


def test_kwargs_expose_the_parent_parameters_that_the_child_does_not_set():
    parameters = parameters_of(Child)
    assert {name: p.default for name, p in parameters.items()} == {
        "rate": REQUIRED,
        "broken": 1.5,
        "width": 8,
        "depth": 2,
    }


def test_an_unresolvable_annotation_does_not_affect_the_others():
    parameters = parameters_of(Child)
    assert [parameters[name].type.metavar for name in ("rate", "broken")] == ["FLOAT", "FLOAT"]


def test_help_comes_from_every_docstring_and_style():
    helps = [parameters_of(Child)[name].help for name in ("rate", "width", "depth")]
    assert helps == ["How fast.", "How wide.", "How deep, as in Deep."]
    assert summary_of(Child) == "A child that fills in some of its parent's parameters."


def test_a_class_without_a_constructor_inherits_its_parameters():
    class Subclass(Parent): ...

    class Plain(nn.Module): ...

    assert list(parameters_of(Subclass)) == ["channels", "width", "depth", "fixed"]
    assert not parameters_of(Plain)


def test_the_annotation_wins_over_the_default_and_none_is_implied():
    def factory(decay: float = 0, limit: int = None): ...  # noqa: RUF013

    parameters = parameters_of(factory)
    assert repr(parameters["decay"].type.read(Words(["1"]))) == "1.0"
    assert parameters["limit"].type.read(Words(["none"])) is None


def test_a_dataclass_default_factory_gives_the_default():
    @dataclass
    class Widths:
        widths: list[int] = field(default_factory=lambda: [1, 2])

    assert parameters_of(Widths)["widths"].default == [1, 2]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_a_lazy_annotation_may_name_what_only_a_type_checker_imports():
    class Lazy(nn.Module):
        def __init__(self, sizes: Absent = 3, rate: float = 1): ...  # noqa: F821

        def forward(self, frames: Absent): ...  # noqa: F821

    runner.register(Lazy)
    parameters = parameters_of(Lazy)
    assert [each.default for each in parameters.values()] == [3, 1]
    assert all(each.type for each in parameters.values())
