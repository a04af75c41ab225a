"""`python -m benchmarks`: time jaxmle beside its peers, and print a Markdown table."""

import argparse
import importlib

import jax

from benchmarks.timing import HEADER

SUITES = [
    "spots",
    "events",
    "collection",
    "small",
    "first_calls",
    "regression",
    "untuned",
    "inference",
    "families",
    "calls",
    "scale",
    "latent",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    device = jax.devices(options.device)[0]
    jax.config.update("jax_default_device", device)
    print(f"JAX {jax.__version__} on {device.device_kind}\n\n{HEADER}")
    for suite in options.suites or SUITES + ["gpu"] * (options.device == "gpu"):
        for row in importlib.import_module(f"benchmarks.{suite}").run():
            print(row, flush=True)


if __name__ == "__main__":
    main()
