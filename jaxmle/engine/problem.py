"""A likelihood with its numbers: everything that a solve needs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmle.engine.compile import Executables, executables_for
from jaxmle.engine.placement import Devices
from jaxmle.model.binding import FACTORS, Signature
from jaxmle.model.bounds import BoundsByLabel
from jaxmle.model.data import Each
from jaxmle.model.lazy import Lazy
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.parameters import Layout
from jaxmle.solver.arrays import Numeric


class Settings(NamedTuple):
    """The model, and the options of a call that are not numbers to fit."""

    model: Signature
    covariance: str
    max_steps: int | None
    dtype: np.dtype
    batch: bool = False
    progress: bool | None = None
    devices: Devices = None
    optimizer: Any = None
    solving: bool = True  # false if W is only evaluated, which any number of parameters allows
    sources: tuple[object, ...] = ()  # `data` with the entries that only `plot(x=)` reads
    latent: tuple[str, ...] = ()  # the parameters that are integrated out
    nodes: int | None = None  # of their quadrature; None for as many as are safe without trying
    adds_nodes: bool = False  # whether a single fit adds more, until its estimates stop moving


class Problem(NamedTuple):
    """One fit, or a batch of fits whose data have one shape."""

    settings: Settings
    executables: Executables
    inputs: tuple[Numeric, ...]  # of the likelihood; None for a parameter that is wholly free
    per_fit: tuple[bool, ...]  # which inputs have a leading axis of fits
    bounds: BoundsByLabel  # of every parameter, free or not
    start: Numeric  # like the bounds: (p,), or (fits, p) if it differs per fit
    lower: Numeric
    upper: Numeric
    fits: int | None  # their number; None for a single fit

    @property
    def likelihood(self) -> Likelihood:
        return self.executables.likelihood

    @property
    def layout(self) -> Layout:
        return self.executables.likelihood.layout

    @property
    def fixed(self) -> tuple[Numeric, ...]:
        return self.inputs[: len(self.layout.slots)]

    @property
    def input_dtypes(self) -> list[np.dtype]:
        """As the program takes them. A batch keeps the compact types that it was given."""
        program = self.likelihood.program
        return [program.types[v].dtype for v in program.inputs]

    def start_and_bounds(self) -> list[np.ndarray]:
        """The start, the lower and the upper bounds of a batch, each with a row per fit."""
        shape = (self.fits or 0, self.layout.size)
        return [np.broadcast_to(a, shape) for a in (self.start, self.lower, self.upper)]

    def with_covariance(self, kind: str) -> Problem:
        return self._replace(settings=self.settings._replace(covariance=kind))

    def on_one_device(self) -> Problem:
        if self.settings.devices is None:
            return self
        executables = executables_for(self.likelihood.traced, self.layout.free, None, True, False)
        inputs = tuple(a if isinstance(a, Lazy | None) else np.asarray(a) for a in self.inputs)
        settings = self.settings._replace(devices=None)
        return self._replace(settings=settings, executables=executables, inputs=inputs)

    def weight_units(self) -> np.ndarray:
        """`Likelihood.weight_unit`, with one element for each fit."""
        slots = self.likelihood.traced.slots
        factors = [
            np.asarray(a) if s.name in FACTORS else a
            for s, a in zip(slots, self.inputs, strict=False)
        ]
        units = self.likelihood.weight_unit(factors, self.per_fit)
        return np.broadcast_to(units, 1 if self.fits is None else self.fits)

    def observations(self) -> Numeric:
        """The n of BIC, for the fit or for each."""
        return self.likelihood.structure.units.observations(self.inputs, self.per_fit)

    def factors(self) -> dict[str, Any]:
        """The weights, the frequencies and the clusters, as entries of the data."""
        slots = self.likelihood.traced.slots
        return self._entries({slot.name for slot in slots if slot.name in FACTORS}, {})

    def entries_with(self, replaced: Mapping[int, Each]) -> dict[str, Any]:
        """The entries of the data that change if some inputs are replaced, by position."""
        return self._entries({self.likelihood.traced.slots[i].name for i in replaced}, replaced)

    def _entries(self, names: Collection[str], replaced: Mapping[int, Each]) -> dict[str, Any]:
        traced, pairs = self.likelihood.traced, zip(self.inputs, self.per_fit, strict=True)
        arrays = {**dict(enumerate(Each(a) if own else a for a, own in pairs)), **replaced}
        return {
            name: structure.unflatten(
                [arrays[i] for i, s in enumerate(traced.slots) if s.name == name]
            )
            for name, structure in traced.data
            if name in names
        }

    def inputs_of(self, index: Numeric, cast: bool) -> tuple[Numeric, ...]:
        """The inputs of some fits; if `cast`, on the host and in the program's types."""
        return tuple(
            a if not own else np.asarray(a[index], dtype) if cast else a[index]
            for a, own, dtype in zip(self.inputs, self.per_fit, self.input_dtypes, strict=True)
        )

    def take(self, index: Numeric) -> Problem:
        """Some fits of a batch, or with an integer one of them."""
        shape = np.broadcast_to(0, self.fits or 0)[index].shape
        ranks = {slot.label: len(slot.shape) for slot in self.layout.slots}
        start, lower, upper = (
            a[index] if a.ndim > 1 else a for a in (self.start, self.lower, self.upper)
        )
        return self._replace(
            settings=self.settings._replace(batch=bool(shape)),
            inputs=self.inputs_of(index, cast=not shape),
            per_fit=tuple(own and bool(shape) for own in self.per_fit),
            bounds={
                label: [end[index] if end.ndim > ranks[label] else end for end in ends]
                for label, ends in self.bounds.items()
            },
            start=start,
            lower=lower,
            upper=upper,
            fits=shape[0] if shape else None,
        )
