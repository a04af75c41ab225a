"""Count launches and memory traffic in the text of a program that XLA has optimised."""

import math
import re
from typing import NamedTuple

_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) .*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_PRODUCT = re.compile(r" dot\(|cublas\$(gemm|lt)")
_FREE = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple"}


class Cost(NamedTuple):
    launches: int
    traffic: int  # bytes, if each kernel reads all its arguments and writes its results once


def costs_by_depth(text: str) -> list[Cost]:
    """Outside all loops, in one pass of the outermost loops, in one of those inside them, ..."""
    found = _COMPUTATION.findall(text)
    bodies, totals = {name: body for _, name, body in found}, dict[int, Cost]()

    def visit(name: str, depth: int) -> None:
        rows = _INSTRUCTION.findall(bodies[name])
        sizes = {result: _bytes(shape) for result, shape, *_ in rows}
        for result, _, kind, operands, rest in rows:
            if kind in ("while", "call", "conditional"):
                for inner in dict.fromkeys(re.findall(r"%[\w.-]+", rest)):
                    if inner in bodies:
                        visit(inner, depth + (kind == "while"))
            elif kind not in _FREE:
                read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
                launches, traffic = totals.get(depth, (0, 0))
                totals[depth] = Cost(launches + 1, traffic + read + sizes[result])

    visit(next(name for entry, name, _ in found if entry), 0)
    return [totals.get(depth, Cost(0, 0)) for depth in range(max(totals) + 1)]


def rounds_products(text: str) -> bool:
    """Whether a float32 matrix product may use TF32."""
    # Other calls of cuBLAS, such as a triangular solve, are not products and take no precision.
    products = (line for line in text.splitlines() if _PRODUCT.search(line))
    return "tf32" in text or any(
        "f32[" in line and "highest" not in line.lower() for line in products
    )


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in lengths.split(",") if n)
        for _, bits, lengths in _ARRAY.findall(shape)
    )
