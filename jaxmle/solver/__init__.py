"""Maximise a function of a flat vector inside a box, and diagnose the result."""
