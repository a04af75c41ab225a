"""All handling of traced programs: reading, comparing, rewriting and differentiating them."""
