"""Turn a `Problem` into a `Solution`: precision, compilation, batches and implicit derivatives."""
