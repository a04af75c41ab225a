"""A fit in one file: a ZIP of NumPy arrays and a JSON header, with no pickle and no code."""

import contextlib
import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxmle.engine.record import Record
from jaxmle.model.binding import Skeleton, structure_of
from jaxmle.model.data import Each
from jaxmle.model.parameters import Layout
from jaxmle.model.tracing import Form, Slot
from jaxmle.solver.solution import Solution

FORMAT, VERSION = "jaxmle fit", 2


def save(record: Record, path: str | os.PathLike[str]) -> None:
    """Whatever happens, the path holds either its old contents or the whole new file."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            # The new file is no more widely readable than the one that it replaces.
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            write(record, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"Cannot save to {os.fspath(path)!r}: its folder does not exist."
        ) from None
    finally:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()


def write(record: Record, file: BinaryIO) -> None:
    arrays = dict[str, Any]()

    def encoded(node: Any) -> Any:
        """A tree as JSON, with its arrays set aside."""
        if node is None or isinstance(node, str | int):
            return node
        if isinstance(node, Each):
            return {"each": encoded(node.values)}
        if isinstance(node, dict):
            return {
                "dict": [
                    [key if key is None or isinstance(key, int) else str(key), encoded(v)]
                    for key, v in node.items()
                ]
            }
        if isinstance(node, tuple | list):
            return {"list" if isinstance(node, list) else "tuple": [encoded(item) for item in node]}
        arrays[f"array{len(arrays)}"] = np.asarray(node)
        return {"array": len(arrays) - 1}

    header = {"format": FORMAT, "version": VERSION} | _header(record, encoded)
    np.savez(
        file,
        allow_pickle=False,
        header=np.frombuffer(json.dumps(header).encode(), np.uint8),
        **arrays,
    )


def _header(record: Record, encoded: Callable[[Any], Any]) -> dict[str, Any]:
    layout = record.layout
    return {
        "parameters": [
            [name, encoded(_skeleton(structure))] for name, structure in layout.structures
        ],
        "slots": [
            [s.name, s.label, s.shape, s.dtype.name, int(s.form), list(free)]
            for s, free, _ in layout.spans()
        ],
        "labels": {slot.label: slot.labels for slot in layout.slots if slot.labels},
        "information": record.information,
        "notes": record.notes,
        "solutions": [
            encoded(solution._asdict()) for solution in (record.solution, *record.maxima)
        ],
        "factors": encoded(dict(record.factors or {})),
        "fixed": encoded(record.fixed),
        "limits": encoded(record.bounds),
        "observations": encoded(record.observations),
        "bias": encoded(record.bias),
        "units": encoded(record.units),
        "unit_name": record.unit_name,
        # Version 1 ends here.
        "latent_errors": encoded(record.latent_errors),
        "nodes": record.nodes,
        "shared_names": record.shared_names,
        "maximised_out": record.maximised_out,
        "keys": encoded(record.keys),
        "key_names": record.key_names,
        "shared": record.shared and _header(record.shared, encoded),
    }


def _skeleton(structure: Any) -> Any:
    """The parameter's tree with numbers for leaves.

    A class, which is code, becomes a plain container.
    """
    numbers = iter(range(structure.num_leaves))

    def plain(node: Any) -> Any:
        if node.node_data() is None:
            return next(numbers)
        (kind, keys) = node.node_data()
        children = [plain(child) for child in node.children()]
        if kind is dict:
            return dict(zip(keys, children, strict=True))
        return None if kind is type(None) else children if kind is list else tuple(children)

    if not isinstance(structure, Skeleton):
        return plain(structure)
    if structure.others:
        return tuple(numbers)
    tree = plain(structure.structure)
    return structure._replace(structure=jax.tree.structure(tree)).unflatten(jax.tree.leaves(tree))


def load(path: str | os.PathLike[str]) -> Record:
    with open(path, "rb") as file:
        return read(file, repr(os.fspath(path)))


def read(file: BinaryIO, name: str) -> Record:
    try:
        with zipfile.ZipFile(file) as archive:

            def array(entry: str) -> np.ndarray:
                with archive.open(f"{entry}.npy") as member:
                    found = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # to its end, which verifies the checksum
                found.flags.writeable = False
                return found

            header = json.loads(array("header").tobytes())
            if header["format"] == FORMAT and header["version"] <= VERSION:
                return _decoded(header, array)
            problem = (
                f"has format version {header['version']}, and this jaxmle reads up to {VERSION}. "
                "It is from a newer release: upgrade jaxmle"
                if header["format"] == FORMAT
                else "is not a saved fit"
            )
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        MemoryError,
    ) as error:
        raise ValueError(
            f"{name} is not a saved fit, or is truncated or damaged ({error})."
        ) from None
    raise ValueError(f"{name} {problem}.")


def _decoded(header: dict[str, Any], array: Any) -> Record:
    def decoded(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "array":
            return array(f"array{content}")
        if kind == "each":
            return Each(decoded(content))
        if kind == "dict":
            return {key: decoded(value) for key, value in content}
        return {"list": list, "tuple": tuple}[kind](map(decoded, content))

    labels = header.get("labels", {})
    slots = tuple(
        Slot(name, label, tuple(shape), np.dtype(dtype), Form(form), tuple(labels.get(label, ())))
        for name, label, shape, dtype, form, _ in header["slots"]
    )
    free = tuple(
        range(len(entry[-1])) if len(entry[-1]) == math.prod(slot.shape) else tuple(entry[-1])
        for entry, slot in zip(header["slots"], slots, strict=True)
    )
    structures = tuple((name, structure_of(decoded(tree))) for name, tree in header["parameters"])
    solution, *maxima = (Solution(**decoded(fields)) for fields in header["solutions"])
    layout = Layout(structures, slots, free)
    if solution.x.shape != (*solution.status.shape, layout.size):
        raise ValueError("its arrays do not match its names")
    return Record(
        solution=solution,
        fixed=decoded(header["fixed"]),
        bounds=decoded(header["limits"]),
        observations=decoded(header["observations"]),
        layout=layout,
        information=header["information"],
        bias=decoded(header["bias"]),
        units=decoded(header.get("units")),
        unit_name=header.get("unit_name", ""),
        notes=tuple(header["notes"]),
        factors=decoded(header["factors"]),
        maxima=tuple(maxima),
        latent_errors=decoded(header.get("latent_errors")) or (),
        nodes=header.get("nodes", 1),
        shared_names=tuple(header.get("shared_names", ())),
        maximised_out=header.get("maximised_out", 0),
        keys=decoded(header.get("keys")) or (),
        key_names=tuple(header.get("key_names", ())),
        shared=_decoded(header["shared"], array) if header.get("shared") else None,
    )
