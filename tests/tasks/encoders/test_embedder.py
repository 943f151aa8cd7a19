"""The image path. On a CPU, the `nvjpeg` decoder is the GPU's code over libjpeg."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tasks.encoders.interface import Mode
from tasks.encoders.models.base import Call, Encoder
from tasks.encoders.running import forward, pixels
from tasks.encoders.running.choice import LEAST_COSINE, quickest_mode
from tasks.encoders.running.embedder import Embedder
from tasks.encoders.running.forward import Forward
from tasks.images.preprocess import Preprocess
from tests.support.checkpoints import CPU, embedder_of
from tests.support.synthetic import file_of, make_image

MODES = [Mode(), Mode("float32", "nvjpeg")]
JPEGS = [file_of(make_image(seed, (60 + seed % 3 * 21, 70)), "JPEG", quality=95) for seed in range(40)]


def cosines(first, second):
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def plain(function=lambda pixels: pixels.flatten(1), preprocess=Preprocess(32, 32), transform=None):  # noqa: B008
    return Embedder(Encoder(Call(function), preprocess, transform), CPU, 2)


@pytest.mark.parametrize(
    "mode", [Mode("float32", "nvjpeg"), Mode("float16", "nvjpeg"), Mode("bfloat16"), Mode(decoder="uint8")]
)
def test_a_mixed_batch_gives_the_exact_vectors_in_order(tmp_path, tiny_clip, mode):
    image, rotated = make_image(50, (80, 64)), Image.Exif()
    rotated[0x0112] = 6
    odd = [file_of(image), file_of(image.convert("CMYK"), "JPEG"), b"junk", file_of(image.convert("L"), "JPEG")]
    odd += [file_of(make_image(1, size), "JPEG") for size in ((1, 1), (60_000, 1), (40, 9000))]
    sideways = file_of(image, "JPEG", exif=rotated)
    upright = file_of(ImageOps.exif_transpose(Image.open(io.BytesIO(sideways))))
    files = [*JPEGS[:5], *odd, JPEGS[5][:-99], *JPEGS[6:], upright, sideways]
    embedder = embedder_of(tmp_path, encoder="open_clip", name=tiny_clip)
    exact, found = embedder.images(files, Mode()), embedder.images(files, mode)
    assert list(found.rejected) == list(exact.rejected) == [7, 12]
    assert found.vectors.dtype == np.float32 and cosines(found.vectors, exact.vectors).min() > LEAST_COSINE
    np.testing.assert_allclose(exact.vectors[5], embedder.images(odd[:1], Mode()).vectors[0], atol=1e-4)
    for vectors in (exact.vectors, found.vectors):
        assert cosines(vectors[-1:], vectors[-2:-1]) > 0.9999


@pytest.mark.parametrize("recipe", [Preprocess(40, 32), Preprocess(90, 80, True, interpolation="bilinear")])
def test_both_paths_give_the_same_pixels(monkeypatch, recipe):
    monkeypatch.setattr(pixels, "_GROUP_PIXELS", 30_000)
    exact, found = (plain(preprocess=recipe).images(JPEGS, mode).vectors for mode in MODES)
    assert abs(found - exact).mean() < 0.01


def test_a_group_that_the_decoder_fails_goes_through_pil():
    files = [JPEGS[0], JPEGS[1].replace(b"\xff\xc4", b"\xff\xc4\x00\x04\xff\xff\xff\xc4", 1)]
    on_cpu, found = (plain().images(files, Mode(decoder=name)) for name in ("uint8", "nvjpeg"))
    assert list(found.rejected) == [1]
    np.testing.assert_array_equal(found.vectors, on_cpu.vectors)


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
def test_staying_in_bytes_gives_pils_pixels(size, recipe):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))
    decoder, files = pixels.Decoder(Encoder(torch.nn.Identity(), recipe), CPU, 1), [file_of(noise), JPEGS[0]]
    exact, found = (decoder.batch(files, name, torch.float32).pixels for name in ("pil", "uint8"))
    levels = ((found - exact) * 255 * torch.tensor(recipe.std)[:, None, None]).abs()
    assert found.is_contiguous() and levels.max() < 2.01 and levels.mean() < 0.05


def test_a_transformers_model_gets_its_own_processors_pixels_from_bytes(tmp_path, tiny_dinov2):
    embedder = embedder_of(tmp_path, encoder="transformers", name=tiny_dinov2)
    files = [file_of(make_image(0, size)) for size in ((9, 7), (90, 50), (33, 200))]
    exact, found = (embedder.images(files, Mode(decoder=name)).vectors for name in ("pil", "uint8"))
    np.testing.assert_allclose(found, exact, atol=1e-5)


@pytest.mark.parametrize(
    ("seconds", "refused", "chosen", "asked"),
    [([9, 2, 3], [], 1, [1]), ([9, 2, 1], [2], 1, [2, 1]), ([9, 1.02, 1], [], 1, [2, 1]), ([1, 2, 3], [], 0, [])],
)
def test_the_quickest_mode_that_agrees_wins_unless_a_more_exact_one_ties(seconds, refused, chosen, asked):
    modes, tried = [Mode(), Mode("float16"), Mode("bfloat16")], []

    def agrees(mode):
        tried.append(modes.index(mode))
        return tried[-1] not in refused

    assert (quickest_mode(dict(zip(modes, seconds, strict=True)), agrees), tried) == (modes[chosen], asked)


def test_a_mode_that_fails_or_gives_other_vectors_is_not_chosen_however_quick(monkeypatch):
    modes, recipe, time_modes = (
        [Mode(), Mode("float16"), Mode("float16", "nvjpeg")],
        Preprocess(32, 32),
        Embedder.time_modes,
    )

    def later_is_quicker(*arguments):
        return {mode: 1 / (1 + modes.index(mode)) for mode in time_modes(*arguments)}

    def mirrored(image):
        return torch.from_numpy(recipe.apply(image)).flip(2)

    monkeypatch.setattr(Embedder, "time_modes", later_is_quicker)
    assert plain().choose_mode(modes, JPEGS) == modes[2]
    assert plain(transform=mirrored).choose_mode(modes, JPEGS) == modes[1]
    assert plain(preprocess=None, transform=mirrored).choose_mode(modes, JPEGS) == modes[1]
    assert plain(lambda pixels: pixels.flatten(1) * 60_000).choose_mode(modes, JPEGS) == modes[0]
    assert plain(lambda pixels: pixels.flatten(1) @ torch.ones(3072, 2)).choose_mode(modes, JPEGS) == modes[0]
    monkeypatch.setattr(pixels.Decoder, "_by_nvjpeg", lambda *_: torch.ones(2) @ torch.ones(3))
    assert plain().choose_mode(modes, JPEGS) == modes[1]


def test_an_overflow_of_half_precision_is_mended_and_nan_is_rejected():
    overflowing = plain(lambda pixels: pixels.flatten(1) * 60_000)
    found = overflowing.images([b"", *JPEGS[:3]], Mode("float16"))
    np.testing.assert_allclose(found.vectors, overflowing.images(JPEGS[:3], Mode()).vectors, rtol=0.01)
    assert plain(lambda pixels: pixels.flatten(1) / 0).images(JPEGS[:1], Mode("float16")).rejected == {
        0: "has an embedding that holds NaN or infinity"
    }


def test_the_batch_halves_until_it_fits():
    def tower(batch):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return 2 * batch

    room, run, inputs = 5, Forward(tower, 64), torch.arange(70.0)
    assert torch.equal(run(inputs, torch.neg), -2 * inputs) and run.batch_size == 4
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        run(inputs, torch.neg)


@pytest.mark.parametrize("works", [True, False])
def test_only_a_long_job_is_compiled_and_only_its_full_batches(monkeypatch, works):
    sizes = []

    def backend(graph, inputs):
        sizes.append(len(inputs[0]))
        return graph.forward if works else 1 / 0

    compile_with = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda tower, **options: compile_with(tower, backend=backend, **options))
    monkeypatch.setattr(Forward, "seconds_each", lambda self, batch: 0.001)
    run, inputs = Forward(Call(torch.sin), 4), torch.randn(10, 2)
    break_even = int(forward.COMPILE_SECONDS / forward.COMPILE_SAVING / 0.001)
    for images_left, compiled in ((break_even - 9, []), (break_even + 9, [4]), (break_even + 9, [4])):
        run.compile_if_repaid(inputs, images_left)
        assert torch.allclose(run(inputs, torch.neg), -inputs.sin()) and sizes == compiled


@pytest.mark.parametrize("width", range(64, 72))
def test_the_recipe_of_a_transformers_model_crops_where_its_processor_does(tmp_path, tiny_dinov2, width):
    encoder, image = embedder_of(tmp_path, encoder="transformers", name=tiny_dinov2).encoder, make_image(0, (width, 32))
    np.testing.assert_allclose(encoder.preprocess.apply(image), encoder.transform(image), atol=0.02)


def test_the_batch_halves_if_its_pixels_do_not_fit(monkeypatch):
    def batch(decoder, files, *arguments):
        if len(files) > 1:
            raise torch.OutOfMemoryError
        return make_batch(decoder, files, *arguments)

    expected, make_batch = plain().images(JPEGS, Mode()).vectors, pixels.Decoder.batch
    monkeypatch.setattr(pixels.Decoder, "batch", batch)
    np.testing.assert_array_equal(plain().images(JPEGS, Mode()).vectors, expected)


def test_batches_are_full_again_once_other_work_has_freed_the_memory():
    def tower(batch):
        if is_full:
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return batch.flatten(1)

    embedder, is_full, sizes = plain(tower), True, []
    with pytest.raises(torch.OutOfMemoryError):
        embedder.images(JPEGS, Mode())
    is_full = False
    embedder.forget_memory_limits()
    embedder.images(JPEGS, Mode())
    assert max(sizes) == len(JPEGS)
