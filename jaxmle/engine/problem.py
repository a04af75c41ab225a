"""A likelihood with its numbers: everything that a solve needs."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.placement import Devices
from jaxmle.engine.programs import Programs, programs_for
from jaxmle.likelihood.binding import FACTORS, Signature
from jaxmle.likelihood.bounds import Limits
from jaxmle.likelihood.columns import Each, Numeric
from jaxmle.likelihood.layout import Layout
from jaxmle.likelihood.likelihood import Likelihood


class Settings(NamedTuple):
    model: Signature
    covariance: str
    max_steps: int | None
    dtype: np.dtype
    batch: bool = False
    progress: bool | None = None
    devices: Devices = None
    optimizer: Any = None
    solving: bool = True  # false if W is only evaluated, which any number of parameters allows


class Problem(NamedTuple):
    settings: Settings
    programs: Programs
    inputs: tuple[Any, ...]  # of the likelihood; None for a parameter that is wholly free
    per_fit: tuple[bool, ...]  # which inputs have a leading axis of fits
    limits: Limits  # of every parameter, free or not
    start: Numeric  # like the bounds: (p,), or (fits, p) if it differs per fit
    lower: Numeric
    upper: Numeric
    fits: int | None  # their number; None for a single fit

    @property
    def likelihood(self) -> Likelihood:
        return self.programs.likelihood

    @property
    def layout(self) -> Layout:
        return self.programs.likelihood.layout

    @property
    def fixed(self) -> tuple[Any, ...]:
        return self.inputs[: len(self.layout.slots)]

    def controls_by_fit(self) -> list[np.ndarray]:
        """The start, the lower and the upper bounds of a batch, each with a row per fit."""
        assert self.fits is not None
        shape = (self.fits, self.layout.size)
        return [np.broadcast_to(a, shape) for a in (self.start, self.lower, self.upper)]

    def with_covariance(self, kind: str) -> "Problem":
        settings = self.settings
        if kind == settings.covariance:
            return self
        with precision.scope(settings.dtype):
            programs = programs_for(
                self.likelihood.traced, self.layout.free, kind, settings.devices, settings.batch
            )
        return self._replace(settings=settings._replace(covariance=kind), programs=programs)

    def observations(self) -> Any:
        likelihood, count = self.likelihood, self.likelihood.observations
        for term in likelihood.terms if likelihood.repeated else ():
            if (i := likelihood.input_of(term.frequency)) is not None:
                given = self.inputs[i]
                mean = given.mean(axis=tuple(range(self.per_fit[i], given.ndim)))
                count = count + term.observations * (mean - 1)
        return count

    def factors(self) -> dict[str, Any]:
        """The weights and the frequencies, as entries of the data."""
        traced, found = self.likelihood.traced, {}
        for name, structure in (entry for entry in traced.data if entry[0] in FACTORS):
            triples = zip(traced.slots, self.inputs, self.per_fit, strict=False)
            found[name] = structure.unflatten(
                [Each(a) if own else a for s, a, own in triples if s.name == name]
            )
        return found

    def inputs_of(self, index: Any) -> tuple[Any, ...]:
        """A batch keeps the compact types that it was given; a single fit has the program's."""
        program = self.likelihood.program
        single = isinstance(index, numbers.Integral)
        return tuple(
            a if not own else np.asarray(a[index], program.types[v].dtype) if single else a[index]
            for a, own, v in zip(self.inputs, self.per_fit, program.inputs, strict=True)
        )

    def take(self, index: Any) -> "Problem":
        """Some fits of a batch, or with an integer one of them."""
        shape = np.broadcast_to(0, self.fits or 0)[index].shape
        ranks = {slot.label: len(slot.shape) for slot in self.layout.slots}
        start, lower, upper = (
            a[index] if a.ndim > 1 else a for a in (self.start, self.lower, self.upper)
        )
        return self._replace(
            settings=self.settings._replace(batch=bool(shape)),
            inputs=self.inputs_of(index),
            per_fit=tuple(own and bool(shape) for own in self.per_fit),
            limits={
                label: [end[index] if end.ndim > ranks[label] else end for end in ends]
                for label, ends in self.limits.items()
            },
            start=start,
            lower=lower,
            upper=upper,
            fits=shape[0] if shape else None,
        )
