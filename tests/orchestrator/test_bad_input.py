"""Mistakes that `orch sweep` refuses before any work."""

import numpy as np
import pytest

from tests.support.synthetic import make_labels, write_images, write_sweep


@pytest.fixture
def refusal(orch, tmp_path):
    def message(*options, **keys):
        done = orch("sweep", write_sweep(tmp_path, **keys), *options)
        assert done.status == 2
        assert "Traceback" not in done.err and not (tmp_path / "results").exists()
        return done.err

    return message


def with_row(vectors, value):
    return np.vstack([np.full_like(vectors[:1], value), vectors[1:]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"image_embeddings": with_row(a["image_embeddings"], np.nan)}, ".png' holds NaN"),
        (lambda a: {"image_embeddings": with_row(a["image_embeddings"], 0)}, ".png' is zero"),
        (lambda a: {"text_embeddings": with_row(a["text_embeddings"], np.inf)}, "'a photo of a a0 o0' holds NaN"),
        (lambda a: {"texts": a["texts"][1:], "text_embeddings": a["text_embeddings"][1:]}, "\n  'a photo of a a0 o0'"),
        (lambda a: {"images": a["images"][:-1], "image_embeddings": a["image_embeddings"][:-1]}, "\n  'images/0.png'"),
        (lambda a: {"images": a["images"][1:]}, "one row for each"),
        (lambda a: {"images": a["images"].astype(object)}, "pickled Python objects"),
        (lambda a: {"text_embeddings": a["text_embeddings"][:, :4]}, "10 wide and `text_embeddings` 4"),
    ],
)
def test_unusable_embeddings(refusal, tmp_path, stored, change, message):
    np.savez(tmp_path / "mine.npz", **stored | change(stored))
    assert "mine.npz" in (found := refusal()) and message in found


def test_all_missing_files_are_named_together(refusal):
    assert "labels.csv: no such file" in (found := refusal()) and "mine.npz: no such file" in found


def test_a_cut_off_file_of_embeddings(refusal, tmp_path, stored):
    (tmp_path / "mine.npz").write_bytes((tmp_path / "mine.npz").read_bytes()[:500])
    assert "not a whole .npz file" in refusal()


def test_missing_images_are_listed_together(refusal, tmp_path, tiny_dinov2):
    for name in write_images(tmp_path, make_labels())[:2]:
        (tmp_path / name).unlink()
    found = refusal(models={"dino": {"encoder": "transformers", "name": str(tiny_dinov2)}})
    assert "images/0.png is missing" in found and "images/1.png is missing" in found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "model=mien"], "Did you mean 'mine'"),
        (["--only", "mine"], "expected KEY=VALUE"),
        (["--only", "weighting=sample"], "no cell to run"),
        (["--results", "labels.csv"], "no writable folder"),
        (["--json"], "goes with --dry-run"),
    ],
)
def test_wrong_options(refusal, stored, options, message):
    assert message in refusal(*options)


def test_a_message_cannot_act_on_the_terminal(refusal):
    found = refusal(datasets={"d": {"format": "table", "path": "[red]\x1b[2J:smile:.csv"}})
    assert "[red]\\x1b[2J:smile:.csv" in found and "\x1b" not in found


def test_hyperbolic_embeddings_need_their_curvature(refusal, stored):
    assert "`curvature: 1.0`" in refusal(
        models={"m": {"encoder": "precomputed", "path": "mine.npz", "geometry": "hyperbolic"}}
    )


def test_embeddings_of_a_newer_format(refusal, tmp_path, stored):
    np.savez(tmp_path / "mine.npz", **stored, format_version=2)
    assert "Upgrade orch" in refusal()
