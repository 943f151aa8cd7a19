"""Writing the dataset `shapes` as image files and a table, so that the tutorial has a folder like a user's own."""

import os
from pathlib import Path

from orchestrator import events
from tasks.atomic import require_writable, write_file
from tasks.datasets.labels import SPLITS
from tasks.datasets.shapes import ShapesSpec

NAME = "shapes"


def write_drawings(folder: Path) -> None:
    """Write the drawings, `labels.csv`, and in `new` an unlisted drawing of each unseen test pair. Keep what exists."""
    table = folder / "labels.csv"
    if not os.path.lexists(table):
        require_writable(folder, "--to")
        manifest = ShapesSpec(format=NAME).read()
        labels, drawings = manifest.labels, manifest.source
        assert not isinstance(drawings, Path)
        files = {name: name for name in manifest.images}
        for pair in (labels.mask("test") & ~labels.mask("train")).ravel().nonzero()[0].tolist():
            attr, figure = labels.names_of(pair)
            files[f"new/{attr}-{figure}.png"] = f"new/{attr}/{figure}/0.png"
        for file, drawing in files.items():
            if not os.path.lexists(folder / file):
                write_file(folder / file, drawings.read(drawing))
        rows = zip(manifest.images, map(labels.names_of, labels.pairs), labels.splits, strict=True)
        lines = ["image,attr,obj,split", *(f"{name},{attr},{obj},{SPLITS[split]}" for name, (attr, obj), split in rows)]
        write_file(table, "".join(f"{line}\n" for line in lines).encode())  # last, as it marks the folder as complete
    events.note(f"The drawings are in {folder}. Their format is `table`, with the path {table}")
