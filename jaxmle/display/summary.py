"""A fit or a batch as text, and as HTML for notebooks."""

import abc
import collections
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from jaxmle.display.messages import message, steps_of
from jaxmle.display.report import Report
from jaxmle.display.rounding import with_error

MOST_ROWS = 40
FEW_ROWS, FEW_NAMES = 12, 4  # that stand for a longer table, and for a long list of names
LARGEST_MATRIX = 8  # parameters; beyond that, only the strongest correlations are listed

_INFORMATION = {
    "hessian": "",
    "fisher": ", errors from expected information",
    "sandwich": ", sandwich errors",
}

Table = list[list[str]]


class Summary(NamedTuple):
    headline: str
    remark: str
    estimates: Table  # name, estimate, remark
    matrix: Table  # with a header row and a header column
    notes: tuple[str, ...] = ()


class Printable(abc.ABC):
    """A result that prints as text, and as HTML in a notebook."""

    @abc.abstractmethod
    def _summary(self) -> Summary: ...

    def __repr__(self) -> str:
        return text(self._summary())

    def _repr_html_(self) -> str:
        return html(self._summary())


def of_fit(report: Report, notes: Sequence[str]) -> Summary:
    information = _INFORMATION[report.information] + f", {report.units}" * bool(report.units)
    information += ", bias removed" * report.bias_removed
    held = listed([name for name, flag in zip(report.names, report.at_bound, strict=True) if flag])
    rows = [
        [name, f"{value:.6g}", "on its bound"]
        if at_bound
        else [
            name,
            with_error(value, error),
            f"conditional on {held}" if held and np.isfinite(error) else "",
        ]
        for name, value, error, at_bound in zip(
            report.names, report.values, report.errors, report.at_bound, strict=True
        )
    ]
    fixed = [[name, _short(value), "fixed"] for name, value in report.fixed.items()]
    rows = _shortened(rows, FEW_ROWS, "; see to_frame()") + _shortened(
        fixed, FEW_NAMES, " fixed", MOST_ROWS - min(len(rows), MOST_ROWS - FEW_NAMES)
    )
    remark = "" if report.status == "CONVERGED" else message(report)
    return Summary(
        f"{report.status}: W = {report.loglik:.4f} after {steps_of(report)}{information}",
        remark,
        rows,
        _correlations(report.names, report.correlation),
        tuple(note for note in notes if note not in remark),
    )


def of_batch(
    names: Sequence[str],
    counts: Mapping[str, int],
    values: np.ndarray,
    errors: np.ndarray,
    observations: np.ndarray,
) -> Summary:
    """`values` and `errors` are those of the fits that are ok, and `observations` those of all."""
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    table = [["ok fits", "5%", "median", "95%", "median error"]]
    shown = _shown(names, FEW_ROWS, MOST_ROWS)
    for name, column, spread in ((names[i], values[:, i], errors[:, i]) for i in shown):
        if len(column):
            known = spread[np.isfinite(spread)]
            numbers = [
                *np.quantile(column, [0.05, 0.5, 0.95]),
                np.median(known) if len(known) else np.nan,
            ]
            table.append([name, *(f"{number:.5g}" for number in numbers)])
    if len(values) and len(shown) < len(names):
        table.append([f"... {len(names) - len(shown):,} more", "", "", "", ""])
    total = sum(counts.values())
    remark = "" if total == len(values) else "For what happened to fit i, read fits[i].message."
    headline = f"{total:,} fits: {statuses}".rstrip(": ") + _sizes(observations)
    return Summary(headline, remark, [], table if len(table) > 1 else [])


def listed(names: Sequence[str]) -> str:
    """The first few of some names, and how many more there are."""
    rest = len(names) - FEW_NAMES
    return ", ".join(names[:FEW_NAMES]) + f" and {rest:,} more" if rest > 1 else ", ".join(names)


def _sizes(observations: np.ndarray) -> str:
    known = observations[np.isfinite(observations)]
    if not known.size:
        return ""
    ends = " to ".join(dict.fromkeys(f"{end:,.10g}" for end in (known.min(), known.max())))
    return f"; {ends} observation{'s' * (ends != '1')} in each fit"


def _shown(names: Sequence[str], room: int, most: int) -> list[int]:
    """All, unless they are over `most`. Then a long array must not crowd out the other names."""
    if len(names) <= most:
        return list(range(len(names)))
    seen, ranks = collections.Counter[str](), []
    for name in names:
        # Numbered names, such as gamma_17, count as the elements of an array do.
        family = name.partition("[")[0].rstrip("0123456789")
        ranks.append(seen[family])
        seen[family] += 1
    return sorted(np.argsort(ranks, kind="stable")[:room].tolist())


def _shortened(rows: Table, room: int, advice: str, most: int = MOST_ROWS) -> Table:
    shown = [rows[i] for i in _shown([row[0] for row in rows], room, most)]
    rest = len(rows) - len(shown)
    return shown + [["...", f"{rest:,} more{advice}", ""]] * bool(rest)


def text(summary: Summary) -> str:
    lines = [summary.headline, *filter(None, [summary.remark])]
    if summary.estimates:
        width = max(len(name) for name, _, _ in summary.estimates)
        lines += [""] + [
            f"{name:<{width}} = {estimate}" + (f"  ({remark})" if remark else "")
            for name, estimate, remark in summary.estimates
        ]
    if summary.matrix:
        widths = [max(map(len, column)) for column in zip(*summary.matrix, strict=True)]
        lines += [""] + [
            "  ".join(
                [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
            ).rstrip()
            for row in summary.matrix
        ]
    return "\n".join([*lines, "", *summary.notes] if summary.notes else lines)


def html(summary: Summary) -> str:
    def table(rows: Table, header: bool) -> str:
        cells = (
            "".join(
                f"<{tag}>{escape(cell)}</{tag}>"
                for j, cell in enumerate(row)
                for tag in ["th" if j == 0 or (header and i == 0) else "td"]
            )
            for i, row in enumerate(rows)
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>" if rows else ""

    remark = f"<p>{escape(summary.remark)}</p>" if summary.remark else ""
    notes = "".join(f"<p>{escape(note)}</p>" for note in summary.notes)
    # The classes keep a notebook's MathJax from reading dollar signs in names.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>{escape(summary.headline)}</b></p>{remark}"
        f"{table(summary.estimates, False)}{table(summary.matrix, True)}{notes}</div>"
    )


def _correlations(names: Sequence[str], correlation: np.ndarray) -> Table:
    known: Any = np.flatnonzero(np.isfinite(np.diag(correlation)))
    if len(known) < 2:
        return []
    if len(known) <= LARGEST_MATRIX:
        return [["correlation", *(names[j] for j in known)]] + [
            [names[i], *(_correlation(correlation[i, j]) if j <= i else "" for j in known)]
            for i in known
        ]
    rows, columns = (known[side] for side in np.triu_indices(len(known), 1))
    strongest = np.argsort(-np.abs(correlation[rows, columns]))[:LARGEST_MATRIX]
    return [["strongest correlations", ""]] + [
        [f"{names[i]}, {names[j]}", _correlation(correlation[i, j])]
        for i, j in zip(rows[strongest], columns[strongest], strict=True)
    ]


def _correlation(value: float) -> str:
    """With enough digits to tell it from ±1."""
    gap = 1 - abs(value)
    digits = 2 if not 1e-12 < gap < 0.005 else min(int(np.ceil(-np.log10(gap))), 8)
    return f"{round(float(value), digits) + 0.0:.{digits}f}"


def _short(value: np.ndarray) -> str:
    if value.size > 6:
        return f"array of shape {value.shape}"
    return np.array2string(value, separator=", ", formatter={"all": "{:.6g}".format}).replace(
        "\n", ""
    )
