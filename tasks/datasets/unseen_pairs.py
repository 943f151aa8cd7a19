"""The key `unseen_pairs`, with which a sweep file names the pairs to hold out of training."""

from collections import defaultdict
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from tasks.datasets.holdout import Pair
from tasks.datasets.labels import tidy_label
from tasks.errors import InputError, first_few, nearest
from tasks.spec import Spec


def _named_pair(given: Any) -> str | Pair:
    if isinstance(given, dict) and given.keys() == {"attr", "obj"}:
        given = [given["attr"], given["obj"]]
    if isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(name, str | int) for name in given):
        return str(given[0]), str(given[1])
    if not isinstance(given, str):
        raise ValueError("expected an attribute and an object, as in `sliced banana` or `[sliced, banana]`")
    return given


NamedPairs = Annotated[
    tuple[Annotated[str | Pair, BeforeValidator(_named_pair)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class UnseenPairs(Spec):
    """The pairs whose images go to `test`, and those whose images go to `val`. A pair in both is shared between them.

    A plain list in a sweep file stands for both.
    """

    test: NamedPairs
    val: NamedPairs = ()

    @model_validator(mode="wrap")
    @classmethod
    def _from_list(cls, given: Any, validate: Any) -> Any:
        named = validate(given if isinstance(given, dict | cls) else {"test": given, "val": given})
        if not named.test:
            raise ValueError("the list is empty. Name a pair, or delete the key to have pairs drawn")
        return named

    def among(self, pairs: Collection[Pair], origin: str) -> dict[Pair, float]:
        """Find the named pairs among a dataset's `pairs`, and give each the fraction of its images that goes to `val`.

        Raises:
            InputError: If a name fits no pair or several, or a concept would be left with no training image.
        """
        known: defaultdict[str | tuple[str, ...], list[Pair]] = defaultdict(list)
        for pair in pairs:
            known[_key(pair)].append(pair)
            known[_key(" ".join(pair))].append(pair)

        def find(name: str | Pair) -> Pair:
            found, shown = known.get(_key(name), []), name if isinstance(name, str) else " ".join(name)
            if not found:
                hint = (
                    nearest(shown, map(" ".join, pairs)) or "Write an attribute and an object, as in `sliced banana`."
                )
                raise InputError(
                    f"{origin}: `unseen_pairs` names {shown!r}, but no image has that pair. {hint}".strip()
                )
            if len(found) > 1:
                raise InputError(f"{origin}: {shown!r} in `unseen_pairs` fits several pairs. Write it as [attr, obj].")
            return found[0]

        test, val = set(map(find, self.test)), set(map(find, self.val))
        unseen = dict.fromkeys(test, 0.0) | dict.fromkeys(val, 1.0) | dict.fromkeys(test & val, 0.5)
        trained = {concept for pair in pairs if pair not in unseen for concept in enumerate(pair)}
        if lost := sorted(name for _, name in {c for pair in unseen for c in enumerate(pair)} - trained):
            raise InputError(
                f"{origin}: `unseen_pairs` leaves these with no training image. Keep a pair of each:{first_few(lost)}"
            )
        return unseen


def _key(name: str | Pair) -> str | tuple[str, ...]:
    """Return a pair's name in a form that ignores letter case and spacing."""
    return tidy_label(name).lower() if isinstance(name, str) else tuple(tidy_label(part).lower() for part in name)
