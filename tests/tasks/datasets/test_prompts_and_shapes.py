import io

from PIL import Image

from tasks.datasets.labels import Labels
from tasks.datasets.prompts import Prompts
from tasks.datasets.shapes import ShapesSpec

LABELS = Labels.from_names(["Faux.Fur", "{obj}"], ["teddy_bear", "cat"], ["train", "test"])


def test_labels_become_words_in_prompts():
    assert Prompts().fill("pair", LABELS, [1, 2]) == ["a photo of a faux fur teddy bear", "a photo of a {obj} cat"]
    assert Prompts(underscores="keep").fill("obj", LABELS, [1]) == ["a photo of a teddy_bear"]
    assert Prompts(phrases={"Faux.Fur": "FAKE.fur"}).fill("attr", LABELS, [0]) == ["a photo of something FAKE.fur"]


def test_shapes_hold_pairs_out_and_train_every_concept():
    labels = ShapesSpec(format="shapes").load().labels
    seen, val, test = (labels.mask(split) for split in ("train", "val", "test"))
    assert (len(labels.pairs), seen.sum(), (val & ~seen).sum(), (test & ~seen).sum()) == (564, 24, 4, 8)
    assert not (val & test & ~seen).any()
    assert labels.untrained() == ([], [], 0)


def test_shapes_are_drawn_by_their_seed():
    first, again, other = (ShapesSpec(format="shapes", seed=seed).load() for seed in (0, 0, 1))
    name = next(name for name in first.images if name in other.images)
    assert first.source.read(name) == again.source.read(name) != other.source.read(name)
    assert Image.open(io.BytesIO(first.source.read(name))).size == (224, 224)
