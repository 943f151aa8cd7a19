"""Labelling image files from Python, with a file of `orch fit`."""

import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from orchestrator import events
from orchestrator.cache.store import cache_folder, writable_cache
from orchestrator.commands.predict import Asked, labelled_images, rows_of
from orchestrator.display import Display
from orchestrator.execution.new_images import NewImages
from tasks.errors import InputError, first_few

_TYPES = {"rank": pl.Int64, "seen": pl.Boolean} | dict.fromkeys(("image", "attr", "obj", "abstained"), pl.String)


class Labeller:
    """A fitted file, ready to label images as `orch predict` does. Its encoder is loaded once, when it is first needed.

    Args:
        path: The fitted file.
        cache: The cache's folder.
        overrides: Changes to the encoder's keys like those of `--set`, such as `checkpoint=moved.pth`.
        plugins: The folder of the encoder's or the method's plug-in, unless you fitted the file yourself.
        same_model: Whether to use files of embeddings even if they look unlike the training vectors.

    Raises:
        InputError: If the file is unusable.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        cache: str | Path | None = None,
        overrides: Sequence[str] = (),
        plugins: str | Path | None = None,
        same_model: bool = False,
    ) -> None:
        weakref.finalize(self, (stack := ExitStack()).close)
        with events.listening(Display(quiet=True)):
            usable = stack.enter_context(writable_cache(cache_folder(str(cache) if cache else None)))
        folder = Path(plugins).expanduser() if plugins else None
        self._images = NewImages(Path(path).expanduser(), [], usable, overrides, folder, same_model)

    def predict(
        self,
        images: str | Path | Iterable[str | Path],
        *,
        top: int = 1,
        bias: float | None = None,
        min_probability: float | None = None,
        abstain_unfamiliar: bool = False,
    ) -> pl.DataFrame:
        """Return `top` rows for each image, with the columns of `orch predict --format csv`.

        Args:
            images: An image file, a folder of them or a file of embeddings; or several of those.
            top: How many pairs to give for each image.
            bias: What to add to unseen pairs' scores, in place of the fitted bias.
            min_probability: An image whose best pair is less probable gets no label.
            abstain_unfamiliar: Whether an image that is unlike all the training images gets no label.

        Raises:
            InputError: If an image cannot be read. The vectors of the others are cached.
        """
        asked = Asked(top, bias, min_probability, abstain_unfamiliar)
        paths = [images] if isinstance(images, str | os.PathLike) else list(images)
        if others := [type(path).__name__ for path in paths if not isinstance(path, str | os.PathLike)]:
            raise InputError(f"give the paths of images, not a {others[0]}.")
        with events.listening(Display(quiet=True)):
            self._images.take([Path(path).expanduser() for path in paths])
            rows = rows_of(labelled_images(self._images, asked))
            if flaws := self._images.flaws:
                raise InputError(f"some images cannot be labelled:{first_few(flaws)}")
            self._images.report_problems(None)
        return pl.DataFrame(rows, {name: _TYPES.get(name, pl.Float64) for name in asked.columns})
