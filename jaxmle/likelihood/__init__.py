"""Bind and check a model, its data and its parameters; give W and its derivatives."""
