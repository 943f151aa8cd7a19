"""The path from an image file to its vector."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tasks.encoders.embedder import LEAST_COSINE, LEAST_IMAGES_TO_COMPILE, Forward
from tasks.encoders.models.base import Call, Encoder
from tasks.images.preprocess import Preprocess
from tests.support.checkpoints import CPU, FileEmbedder, embedder_of
from tests.support.pretend_gpu import CUDA
from tests.support.synthetic import file_of, make_image

JPEGS = [file_of(make_image(seed, (60 + seed % 3 * 21, 70)), "JPEG", quality=95) for seed in range(40)]
RECIPE = Preprocess(32, 32)


def cosines(first, second):
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def plain(function=lambda pixels: pixels.flatten(1), device=CPU):
    return FileEmbedder(Encoder(Call(function), RECIPE), device, 2)


@pytest.mark.parametrize(("precision", "decoder"), [("bfloat16", "pil"), ("float32", "uint8")])
def test_a_mixed_batch_gives_the_exact_vectors_in_order(tmp_path, tiny_clip, precision, decoder):
    image, rotated = make_image(50, (80, 64)), Image.Exif()
    rotated[0x0112] = 6
    odd = [file_of(image), file_of(image.convert("CMYK"), "JPEG"), b"junk", file_of(image.convert("L"), "JPEG")]
    odd += [file_of(make_image(1, size), "JPEG") for size in ((1, 1), (60_000, 1), (40, 9000))]
    sideways = file_of(image, "JPEG", exif=rotated)
    upright = file_of(ImageOps.exif_transpose(Image.open(io.BytesIO(sideways))))
    files = [*JPEGS[:5], *odd, JPEGS[5][:-99], *JPEGS[6:], upright, sideways]
    embedder = embedder_of(tmp_path, encoder="open_clip", name=tiny_clip)
    exact = embedder.files(files)
    found = embedder_of(tmp_path, encoder="open_clip", name=tiny_clip, decoder=decoder).files(files, precision)
    assert list(found.rejected) == list(exact.rejected) == [7, 12]
    assert found.vectors.dtype == np.float32 and cosines(found.vectors, exact.vectors).min() > LEAST_COSINE
    np.testing.assert_allclose(exact.vectors[5], embedder.files(odd[:1]).vectors[0], atol=1e-4)
    for vectors in (exact.vectors, found.vectors):
        assert cosines(vectors[-1:], vectors[-2:-1]) > 0.9999


@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    recipe=st.builds(
        Preprocess,
        st.integers(48, 64),
        st.just(48),
        st.booleans(),
        interpolation=st.sampled_from(["bicubic", "bilinear"]),
    ),
)
def test_the_quick_filter_gives_nearly_pils_pixels(size, recipe):
    image = make_image(0, size)
    differences = abs(replace(recipe, by_torch=True).levels(image) - recipe.levels(image).astype(int))
    assert differences.shape == (48, 48, 3) and differences.mean() < 0.5


@pytest.mark.parametrize("kind", ["open_clip", "transformers"])
def test_a_recipe_that_any_process_can_follow_gives_the_librarys_pixels(tmp_path, tiny_clip, tiny_dinov2, kind):
    import open_clip
    import transformers

    def process(image):
        return transformers.AutoImageProcessor.from_pretrained(tiny_dinov2)(image, return_tensors="pt").pixel_values[0]

    transform = (
        process if kind == "transformers" else open_clip.create_model_and_transforms(f"local-dir:{tiny_clip}")[2]
    )
    recipe = embedder_of(tmp_path, encoder=kind, name=tiny_clip if kind == "open_clip" else tiny_dinov2).recipe
    for size in [(9, 7), (90, 50), (33, 200), *((width, 32) for width in range(64, 72))]:
        image = make_image(0, size)
        np.testing.assert_allclose(
            recipe.normalise(torch.from_numpy(recipe.levels(image))), transform(image), atol=1e-5
        )


def test_a_recipe_counts_only_as_far_as_it_agrees_with_the_library():
    exact = Encoder(torch.nn.Identity(), RECIPE).transform
    same, near, other = (
        Encoder(torch.nn.Identity(), RECIPE, transform)
        for transform in (exact, lambda image: exact(image) + 0.01, lambda image: exact(image).flip(2))
    )
    assert (same.preprocess, near.preprocess, other.preprocess) == (RECIPE, RECIPE, None)
    assert [FileEmbedder(each, CPU, 1).recipe for each in (same, near, other)] == [RECIPE, None, None]
    mirrored = FileEmbedder(
        Encoder(Call(lambda pixels: pixels.flip(3).flatten(1)), RECIPE, other.own_transform), CPU, 2
    )
    np.testing.assert_array_equal(mirrored.files(JPEGS).vectors, plain().files(JPEGS).vectors)


@pytest.mark.parametrize(
    ("function", "is_fit"),
    [
        (lambda pixels: pixels.flatten(1), True),
        (lambda pixels: pixels.flatten(1) * 60_000, False),
        (lambda pixels: (pixels.flatten(1) + 4096) - 4096, False),
        (lambda pixels: pixels.flatten(1) @ torch.ones(3072, 2, device=pixels.device), False),
    ],
)
def test_a_model_that_is_unfit_for_float16_computes_in_float32_and_says_so(gpu, function, is_fit):
    exact = plain(function).files(JPEGS, "float16").vectors  # a CPU always computes in float32
    with gpu():
        found = (embedder := plain(function, CUDA)).files(JPEGS, "float16").vectors
    assert np.allclose(found, exact, rtol=1e-5, atol=1e-5) != is_fit and bool(embedder.concerns) != is_fit


def test_an_overflow_of_half_precision_is_mended_and_nan_is_rejected(gpu):
    def function(pixels):  # only an image that is white all over overflows
        return pixels.flatten(1) * (1 + 60_000 * (pixels.flatten(1).amin(dim=1, keepdim=True) > 2).to(pixels.dtype))

    files = [b"", JPEGS[0], file_of(Image.new("RGB", (9, 9), "white"))]
    with gpu():
        found = (embedder := plain(function, CUDA)).files(files, "float16")
    assert not embedder.concerns
    np.testing.assert_allclose(found.vectors, plain(function).files(files).vectors, rtol=0.01)
    assert plain(lambda pixels: pixels.flatten(1) / 0).files(JPEGS[:1], "bfloat16").rejected == {
        0: "has an embedding that holds NaN or infinity"
    }


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_the_batch_halves_until_it_fits(error):
    def tower(batch):
        if len(batch) > room:
            raise error
        return 2 * batch

    room, run, inputs = 5, Forward(tower, torch.float32, 64), torch.arange(70.0)
    assert torch.equal(torch.cat(run(70, inputs.__getitem__, torch.neg)), -2 * inputs) and run.batch_size == 4
    room = 0
    with pytest.raises(type(error)):
        run(70, inputs.__getitem__, torch.neg)


def test_another_error_is_not_tried_again():
    run = Forward(lambda batch: batch @ torch.ones(3), torch.float32, 64)
    with pytest.raises(RuntimeError):
        run(70, torch.arange(70.0).__getitem__, torch.neg)
    assert run.batch_size == 64


@pytest.mark.parametrize("works", [True, False])
def test_one_block_is_compiled_for_all_and_only_for_full_batches(tmp_path, tiny_meru, monkeypatch, works):
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward if works else 1 / 0

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda block, **options: compile_with(block, backend=backend, **options))
    encoder = embedder_of(tmp_path, **tiny_meru, layers=[1]).encoder
    inputs, run = torch.cat([encoder.sample_inputs()] * 5), Forward(encoder.tower, torch.float32, 4)
    with torch.inference_mode():
        expected = encoder.vectors(encoder.tower(inputs))
        run.compile_blocks(encoder.network)
        found = run(10, inputs.__getitem__, encoder.vectors)
    assert len(graphs) == 1
    for part, vectors in expected.items():
        torch.testing.assert_close(torch.cat([batch[part] for batch in found]), vectors, atol=1e-4, rtol=1e-4)


def test_the_count_of_images_decides_whether_a_gpu_compiles(gpu, monkeypatch):
    compiled = []
    monkeypatch.setattr(Forward, "compile_blocks", lambda *_: compiled.append(True))
    plain().files(JPEGS[:1], total=LEAST_IMAGES_TO_COMPILE)
    with gpu():
        plain(device=CUDA).files(JPEGS[:1], total=LEAST_IMAGES_TO_COMPILE - 1)
        assert not compiled
        plain(device=CUDA).files(JPEGS[:1], total=LEAST_IMAGES_TO_COMPILE)
    assert compiled


def test_batches_are_full_again_once_other_work_has_freed_the_memory():
    def tower(batch):
        if is_full:
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return batch.flatten(1)

    embedder, is_full, sizes = plain(tower), True, []
    with pytest.raises(torch.OutOfMemoryError):
        embedder.files(JPEGS[:4])
    is_full = False
    embedder.forget_memory_limits()
    embedder.files(JPEGS[:4])
    assert sizes == [4]
