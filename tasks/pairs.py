"""The numbering of attribute-object pairs."""

from typing import Any, NamedTuple, TypeVar

Numbers = TypeVar("Numbers", bound=Any)  # an integer, or an array, a tensor or a series of integers


class PairGrid(NamedTuple):
    """The numbers of attributes and objects, `(A, O)`. A pair's number is its place in a flattened `(A, O)` array."""

    attrs: int
    objs: int

    def number(self, attr: Numbers, obj: Numbers) -> Numbers:
        return attr * self.objs + obj

    def attr_of(self, pair: Numbers) -> Numbers:
        return pair // self.objs

    def obj_of(self, pair: Numbers) -> Numbers:
        return pair % self.objs

    def split(self, pair: Numbers) -> tuple[Numbers, Numbers]:
        """Return the number of a pair's attribute, and that of its object."""
        return self.attr_of(pair), self.obj_of(pair)
