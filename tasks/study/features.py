"""The values of the axis `features`, which says which of an encoder's vectors a cell is fitted on.

`output` is the embedding that the encoder ends with. `layer_N` is taken from its block `N`, where the first block is 1.
`all` joins every layer that the model offers, and the output.
"""

import re
from collections.abc import Collection, Sequence

OUTPUT, ALL = "output", "all"
LAYER_PATTERN = r"layer_([1-9][0-9]{0,3})"


def layer_name(number: int) -> str:
    """Return a layer's name, which is both a value of `features` and the name of an array in a file of embeddings."""
    return f"layer_{number}"


def layer_number(name: str | None) -> int | None:
    """Return the `N` of the name `layer_N`, or None for any other name."""
    return int(match[1]) if (match := re.fullmatch(LAYER_PATTERN, name or "")) else None


def layers_read(features: str | None, offered: Collection[int]) -> list[int]:
    """Return the numbers of the layers that a cell reads, given those that its model offers."""
    if features == ALL:
        return sorted(offered)
    return [number] if (number := layer_number(features)) else []


def parts_read(features: str | None, offered: Collection[int]) -> list[str]:
    """Name the vectors that a cell is fitted on, in the order in which they are joined."""
    layers = [layer_name(number) for number in layers_read(features, offered)]
    return layers if layer_number(features) else [*layers, OUTPUT]


def features_obstacle(features: str, offered: Sequence[int]) -> str | None:
    """Return the reason why a model that offers these layers cannot give `features`, or None if it can."""
    if features != OUTPUT and not offered:
        return "the model has no `layers`"
    if set(layers_read(features, offered)) - set(offered):
        return f"the model's `layers` are {', '.join(map(str, offered))}"
    return None
