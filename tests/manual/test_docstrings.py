"""Every public name has a docstring with an example, and every example is true."""

import doctest
import functools
import importlib
import inspect
import pkgutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmle as jm
from tests.manual.pages import ROOT

OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# The other members of a distribution are for the fitter, and a family's own repeat these.
OF_A_DISTRIBUTION = (
    "log_prob",
    "cdf",
    "log_cdf",
    "log_sf",
    "quantile",
    "sample",
    "mean",
    "variance",
)
FOR_JAX = ("tree_flatten", "tree_unflatten")


def examples():
    names = [info.name for info in pkgutil.walk_packages(jm.__path__, "jaxmle.")]
    for module in [jm, *map(importlib.import_module, names)]:
        found = doctest.DocTestFinder().find(module, globs={"jm": jm, "np": np, "jnp": jnp})
        yield from (test for test in found if test.examples)


def exported():
    for module in (jm, jm.distributions):
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", thing


def members(cls):
    if issubclass(cls, jm.distributions.Distribution):
        return OF_A_DISTRIBUTION if cls is jm.distributions.Distribution else ()
    own = [base for base in cls.__mro__ if base.__module__.startswith("jaxmle")]
    return [
        name
        for base in own
        for name, member in vars(base).items()
        if inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
        if not name.startswith("_") and name not in FOR_JAX
    ]


def public():
    for name, thing in exported():
        yield name, thing
        for member in members(thing) if inspect.isclass(thing) else ():
            yield f"{name}.{member}", getattr(thing, member)


@pytest.mark.parametrize("test", list(examples()), ids=lambda test: test.name)
def test_example(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    outcome = doctest.DocTestRunner(optionflags=OPTIONS).run(test, out=report.append)
    assert not outcome.failed, "".join(report)


def test_every_public_name_has_an_example():
    parser = doctest.DocTestParser()
    assert [name for name, thing in public() if not parser.get_examples(thing.__doc__ or "")] == []


def test_every_argument_is_described():
    missing = [
        f"{name}({argument})"
        for name, thing in public()
        if inspect.isfunction(thing)
        for argument in inspect.signature(thing).parameters
        if argument != "self"
        and not any(m in thing.__doc__ for m in (f"{argument}:", f"`{argument}`"))
    ]
    assert missing == []


def test_the_reference_has_every_public_name():
    listed = (ROOT / "docs/reference.md").read_text(encoding="utf-8").splitlines()
    assert [name for name, _ in exported() if f"::: {name}" not in listed] == []
