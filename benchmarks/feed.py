"""How quickly the driver feeds small JPEG files through an actor, whose model costs nothing, into the cache."""

import io
import json
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.command import measure
from benchmarks.photos import numbered
from benchmarks.synthetic import Size, labels_of, write_table

STAND_IN = """
class Nothing:
    preprocess = {"resize": 16, "crop": 16}

    def __init__(self, device):
        pass

    def encode_images(self, pixels):
        return pixels.flatten(1)  # 768 wide, like a real model's vectors
"""
SWEEP = "models: {nothing: {encoder: 'stand_in:Nothing'}}\ndatasets: {files: {format: table, path: labels.csv}}"


def write_study(folder: Path, count: int) -> None:
    Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 50).convert("RGB").save(picture := io.BytesIO(), "JPEG")
    labels = labels_of(Size(8, 8, 40, (8, 8), (count - 2000, 1000, 1000)))
    for number, name in enumerate(write_table(folder / "labels.csv", labels)):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(numbered(picture.getvalue(), number))
    (folder / "stand_in.py").write_text(STAND_IN)
    (folder / "feed.yaml").write_text(SWEEP)


def main() -> None:
    times = []
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as name:
            write_study(folder := Path(name), count)
            times.append((run := measure("sweep", "feed.yaml", folder=folder)).seconds)
            (timing,) = json.loads((folder / "results/feed/run.json").read_text())["timings"]["embedding"]
            print(f"{count:,} files: {timing['images'] / timing['seconds']:,.0f} a second from the disk into the cache")
            print(f"  the driver's share: {timing['images'] / timing['driver_seconds']:,.0f} a second of its CPU time")
            print(f"  bytes of images that the driver sent: {timing['image_bytes_sent']:,}")
            print(
                f"  the whole sweep: {run.seconds:.1f} s; peaks of {run.driver:.2f} GiB (driver), {run.total:.2f} (all)"
            )
            print(f"  again, all cached: {measure('sweep', 'feed.yaml', folder=folder).seconds:.1f} s")
    print(f"Ten times the images take {times[1] / times[0]:.1f} times as long")


if __name__ == "__main__":
    main()
