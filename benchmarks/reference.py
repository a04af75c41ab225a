"""Outside problems with known answers, which are kept beside the project and not in it."""

import json
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

FOLDER = Path(os.environ.get("JAXMLE_REFERENCE", Path(__file__).parents[2] / "shared/reference"))
ABSENT = f"the reference problems are not in {FOLDER}; set JAXMLE_REFERENCE to their folder"

_FUNCTIONS = ("arctan", "cos", "exp", "expm1", "log", "log1p", "logaddexp", "sin", "sqrt", "where")


def load(collection: str) -> dict[str, dict[str, Any]]:
    """The problems of "nist" or "published", by name. Empty where the folder is absent."""
    files = sorted((FOLDER / collection).glob("*.json"))
    return {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files}


def evaluate(formula: str, variables: dict[str, Any], xp: Any = jnp) -> Any:
    """A problem's formula, in NumPy or in JAX."""
    names = {name: getattr(xp, name) for name in _FUNCTIONS}
    names |= {"pi": np.pi, "gammaln": special.gammaln, "log_ndtr": special.log_ndtr}
    return eval(formula, {"__builtins__": {}}, names | variables)
