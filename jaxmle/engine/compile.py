"""The cache of compiled programs, and the estimates that decide what is worth compiling.

Compiling the model alone takes a tenth of a second, and fusing it with the solver about twenty
times that. So a model starts on the host, and is fused once that has cost, or is about to cost, a
good part of the compilation. The estimates come from counts and not from a clock, so that a script
behaves the same in every run, and in every process of a cluster.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxmle.engine import kernels, placement
from jaxmle.engine.kernels import Data, Inputs, Kernel, PerFit
from jaxmle.engine.placement import SPLIT, WHOLE, Devices
from jaxmle.ir import compat, shortcuts
from jaxmle.ir.program import Values
from jaxmle.model import checks
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.tracing import TracedModel
from jaxmle.objective.plan import Plan
from jaxmle.solver.arrays import Numeric, lenient_promotion

Free = tuple[Sequence[int], ...]  # for each parameter array, the flat positions that are fitted
Options = dict[str, object]

CACHED_MODELS, CACHED_VARIANTS = 32, 8  # traced models, and choices of free parameters for each
CACHED_PROGRAMS = 64  # of one such choice

# Seconds on one core, to within a factor of three.
STEP_SECONDS, LANE_SECONDS = 5e-4, 2e-7  # the solver on NumPy: a step, and an element of a Hessian
CALL_SECONDS = 1e-4  # a call of a compiled program, beside its work
PLAIN_SECONDS, JETS_SECONDS = 2e-9, 3e-11  # one element of one derivative
HOT_SECONDS = 0.3  # a model that has spent this long on the host is likely to spend much more
FUSE_SECONDS = 1.0  # a call that will take this long on the host pays for the compilation itself
HEAVY_SECONDS = 0.01  # a slower evaluation is rewritten at once, and checked
HEAVY_ELEMENTS = 200_000  # and so is one whose arrays are too large for a cache
SLOW_SECONDS = 0.05  # beside a slower one, the time of a step does not matter
UNOPTIMISED_SECONDS = 1e-3  # a quicker evaluation is compiled unoptimised, in half the time

# The elements of a block's arrays, and its most lanes: a CPU's cache, or enough to fill a GPU.
CPU_BLOCK, GPU_BLOCK = (2**14, 1024), (2**24, 2**18)
CACHE_LINE = 64  # bytes

# These are for XLA's CPU compiler; other backends ignore them.
UNOPTIMISED: Options = compat.QUICK_COMPILATION
WIDE: Options = {"xla_cpu_prefer_vector_width": 512}
# XLA vectorises a fused sum over rows, for a fivefold gain, only if it may reorder arithmetic.
# NaN, infinities and division keep their exact meaning. Ill-conditioned problems, which could
# feel the order, are finished by `kernels.expand_along`, which is compiled without this.
REORDERED: Options = WIDE | {
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_fast_math_honor_nans": True,
    "xla_cpu_fast_math_honor_infs": True,
    "xla_cpu_fast_math_honor_division": True,
    "xla_cpu_fast_math_honor_functions": True,
    "xla_cpu_enable_fast_min_max": False,
}


class Placed(NamedTuple):
    devices: Devices
    on_cpu: bool
    undivided: bool  # whether all the rows of a fit are on one device


class Trace(NamedTuple):
    """An earlier trace, which new numbers of the same shapes can use."""

    model: TracedModel
    inputs: tuple[Numeric, ...]  # what it closed over comes last


class RecentlyUsed[Key, Value](collections.OrderedDict[Key, Value]):
    """A dict that forgets the entry that has gone unused for longest."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self.lock = capacity, threading.Lock()

    def fetch(self, key: Key, make: Callable[[], Value]) -> Value:
        with self.lock:
            self[key] = value = self.pop(key) if key in self else make()
            if len(self) > self.capacity:
                self.popitem(last=False)
        return value


class Executables:
    """The compiled programs of one likelihood, each made on first use, and how much it has run."""

    def __init__(self, likelihood: Likelihood, placed: Placed, variants: Variants) -> None:
        checks.check_shapes(likelihood)
        self.likelihood = likelihood
        self.devices, self.on_cpu, self.undivided = placed
        self.variants = variants  # the same traced model, with other parameters free
        self.verified: bool | None = None  # whether the rewritten program equals plain JAX
        self.padding_verified: bool | None = None  # whether this equals the unpadded model
        self.may_pad = False  # whether the model was fitted before, to another number of rows
        self.borrowings = 0  # of the programs of another variant
        # By the width that fusing would use.
        self.host_seconds = collections.defaultdict[int, float](float)
        self.fused_widths = set[int]()
        # For `fused.ascend_small`.
        self.small_loop: Callable[[Inputs, Values, Numeric], Array] | None = None
        self.derived = RecentlyUsed[Hashable, list[Trace]](CACHED_VARIANTS)  # for `derive_problem`
        self._programs = RecentlyUsed[Hashable, Callable[..., Any]](CACHED_PROGRAMS)

    @property
    def has_run(self) -> bool:
        return bool(self.host_seconds or self.fused_widths)

    @property
    def is_heavy(self) -> bool:
        return self.seconds(jets=False) > HEAVY_SECONDS or self.likelihood.largest >= HEAVY_ELEMENTS

    @functools.cached_property
    def as_written(self) -> Plan:
        with self._planning():
            return Plan(self.likelihood, "as written")

    @functools.cached_property
    def written_blocks(self) -> Plan:
        with self._planning():
            return Plan(self.likelihood, "written blocks")

    @functools.cached_property
    def plain(self) -> Plan:
        with self._planning():
            return Plan(self.likelihood, "plain", self.on_cpu)

    @functools.cached_property
    def rewritten(self) -> Plan:
        with self._planning():
            return Plan(self.likelihood, "blocks" if self.undivided else "jets", self.on_cpu)

    @functools.cached_property
    def with_shortcuts(self) -> Executables | None:
        """Of a cheaper program, if there is one. Whoever uses it must check each result."""
        traced = self.likelihood.traced
        with self._planning():
            program = shortcuts.with_shortcuts(traced.program)
        if program is None:
            return None
        likelihood = Likelihood(
            dataclasses.replace(traced, program=program), self.likelihood.layout.free
        )
        placed = Placed(self.devices, self.on_cpu, self.undivided)
        return Executables(likelihood, placed, self.variants)

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        is_double = all(slot.dtype != np.float32 for slot in self.likelihood.traced.slots)
        with lenient_promotion(), jax.enable_x64(is_double):
            yield

    @property
    def fastest(self) -> Plan:
        """Whoever uses this must verify it."""
        return self.as_written if self.verified is False else self.rewritten

    @property
    def general(self) -> Plan:
        """For all but the ascent. Blocks of rows bound the memory that large data needs."""
        if self.verified is False:
            return self.as_written
        return self.rewritten if self.verified and self.rewritten.has_blocks else self.plain

    def seconds(self, jets: bool) -> float:
        """An estimate for the value, gradient and Hessian of one lane."""
        is_vectorised = jets and not self.likelihood.recurs
        return self._work * (JETS_SECONDS if is_vectorised else PLAIN_SECONDS)

    @functools.cached_property
    def _work(self) -> float:
        size = self.likelihood.layout.size
        return self.likelihood.work * (size * (size + 1) / 2 if self.plain.forward else size)

    def width(self, dtype: np.dtype, jets: bool, derivatives: bool = True) -> int:
        """The most lanes that one device should run at once."""
        likelihood, on_cpu = self.likelihood, self.on_cpu
        # On a CPU, XLA's convolution across many lanes does their square of work, and can crash.
        if on_cpu and likelihood.convolves:
            return 1
        elements, most = CPU_BLOCK if on_cpu else GPU_BLOCK
        size, per_lane = max(likelihood.layout.size, 1), likelihood.largest
        elements *= 8 // dtype.itemsize
        if derivatives:
            per_lane = max(per_lane * (1 if jets else size), size * size)
        else:
            elements, most = 16 * elements, 8 * most
        width = min(1 << max((elements // per_lane).bit_length() - 1, 0), most)
        is_lanewise = derivatives and on_cpu and kernels.takes_lanewise_steps(size, width // 2)
        # Arrays whose lengths are a power of two all compete for the same few lines of a cache.
        return width - CACHE_LINE // dtype.itemsize if is_lanewise else width

    def kernel(
        self, kernel: Kernel, plan: Plan, per_fit: PerFit, width: int
    ) -> Callable[[Inputs, Values, Numeric], Array]:
        """With devices, the lanes of a block are spread over them, or else the rows of one fit."""

        def make() -> Callable[..., Array]:
            def program(inputs: Inputs, known: Values, requests: Array) -> Array:
                return kernel(Data(plan, per_fit, inputs, known), requests)

            options = REORDERED if plan.reorderable and kernel is not kernels.expand_along else WIDE
            is_general = kernel not in (kernels.ascend, kernels.ascend_blocks, kernels.expand)
            is_rare = width == 1 and is_general and not (self.is_heavy and plan.jets)
            if kernel is kernels.along_pair or is_rare:
                options = self._for_few_calls()
            passes: tuple[str, ...] = ()
            if kernel is kernels.ascend_blocks:
                has_wide_blocks = width > kernels.FEWEST_BLOCKS
                passes = compat.ONE_THREAD + compat.SEPARATE_KERNELS * has_wide_blocks
            if plan.jets and (width > 1 or not is_general):
                passes += compat.OWN_SUMS
            if passes:
                options = options | compat.without(passes)
            if not self.devices or width == 1:
                return self._jit(program, options)
            specs = tuple(SPLIT if own else WHOLE for own in per_fit), WHOLE, SPLIT
            mesh = placement.mesh(self.devices)
            sharded = jax.shard_map(
                _without_mesh(program), mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False
            )
            return self._jit(sharded, options)

        return self._programs.fetch((kernel, plan, per_fit, width), make)

    def program[Value](
        self, function: Callable[..., Value], *static: Hashable, repeated: bool = False
    ) -> Callable[..., Value]:
        """`function(*static, ...)`, compiled. It is optimised if it is costly or `repeated`."""

        def make() -> Callable[..., Value]:
            options = WIDE if repeated else self._for_few_calls()
            return self._jit(functools.partial(function, *static), options)

        return self._programs.fetch((function, static), make)

    def nested[Value](
        self, function: Callable[..., Value], *static: Hashable
    ) -> Callable[..., Value]:
        """`function(self, *static, ...)`, without the options that a transform forbids."""
        return self._programs.fetch(
            (function, static),
            lambda: jax.jit(lenient_promotion()(functools.partial(function, self, *static))),
        )

    def _for_few_calls(self) -> Options:
        return UNOPTIMISED if self.seconds(jets=False) < UNOPTIMISED_SECONDS else WIDE

    def _jit[Value](self, function: Callable[..., Value], options: Options) -> Callable[..., Value]:
        jit = functools.partial(jax.jit, lenient_promotion()(function), compiler_options=options)
        if self.devices:
            return jit(out_shardings=NamedSharding(placement.mesh(self.devices), WHOLE))
        if self.on_cpu and jax.default_backend() != "cpu":
            return jit(out_shardings=NamedSharding(placement.mesh(jax.devices("cpu")[:1]), WHOLE))
        return jit()


def _without_mesh(function: Callable[..., Array]) -> Callable[..., Array]:
    """JAX traces a derivative rule once, for the mesh of its first use. Other programs share it."""

    def call(*arguments: object) -> Array:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return function(*arguments)

    return call


Variants = RecentlyUsed[Free, Executables]
_models = RecentlyUsed["_Key", Variants](CACHED_MODELS)


def executables_for(
    traced: TracedModel, free: Free, devices: Devices, batch: bool, keep_on_cpu: bool
) -> Executables:
    on_cpu = placement.is_cpu(devices) or (keep_on_cpu and devices is None)
    # Blocks of rows would cut across the devices that share the rows of one fit.
    placed = Placed(devices, on_cpu, batch or devices is None)
    key = _Key(traced, placed)
    variants = _models.fetch(key, lambda: RecentlyUsed(CACHED_VARIANTS))

    def make() -> Executables:
        found = Executables(Likelihood(traced, free), placed, variants)
        if not variants:
            others = (other.traced for other in list(_models) if other.traced.slots != traced.slots)
            found.may_pad = any(other.outline == traced.outline for other in others)
        return found

    return variants.fetch(free, make)


class _Key:
    """A program's fingerprint is long, so it is hashed once."""

    def __init__(self, traced: TracedModel, *placed: Hashable) -> None:
        self.traced, self.placed, self.hash = traced, placed, hash((traced, placed))

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and (self.traced, self.placed) == (
            other.traced,
            other.placed,
        )
