"""A Griffe extension, so that the reference shows a doctest as code and not as a quotation."""

import re

import griffe


class Doctests(griffe.Extension):
    """Griffe reads a section as doctests only if its title is the plural, "Examples"."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring and ">>>" in obj.docstring.value:
            obj.docstring.value = re.sub(
                r"^Example:$", "Examples:", obj.docstring.value, flags=re.M
            )
