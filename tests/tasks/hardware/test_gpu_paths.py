"""Everything that computes on a GPU gives the CPU's results there. Without a real GPU, the device is a pretend one."""

import gc
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from tasks import matrices
from tasks.embeddings import TextTable
from tasks.encoders.embedder import LEAST_COSINE
from tasks.encoders.interface import PRECISIONS
from tasks.hardware.devices import MemoryFallback
from tasks.model.patch_scoring import PatchScoring
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.choices import GEOMETRIES
from tasks.study.methods import METHODS
from tasks.study.settings import Evaluation, Settings
from tasks.study.tasks import WORLDS
from tests.support.checkpoints import CPU, embedder_of, write_dual
from tests.support.command import ROOT
from tests.support.pretend_gpu import CUDA, pretend_gpu
from tests.support.synthetic import file_of, make_embeddings, make_image, make_labels

LABELS = make_labels(attrs=7, objs=8)
FILES = [file_of(make_image(seed, (20 + 25 * (seed % 3), 40)), "JPEG", quality=95) for seed in range(32)]


def test_the_pretend_device_keeps_cudas_rules():
    with pretend_gpu(memory=4000) as gpu:
        here, there = torch.ones(3), torch.ones(3, device="cuda")
        assert (there * 2).device == there[torch.tensor([0])].device == here.to(CUDA).device == CUDA
        assert here.device == there.cpu().device == there.to("cpu").device == CPU and gpu.waits == 2
        for mistake in (lambda: here + there, lambda: torch.cat([here, there]), lambda: here[there.long()]):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        with pytest.raises(TypeError):
            np.asarray(there)
        with pytest.raises(torch.OutOfMemoryError):
            there.repeat(1000)
        there = None
        assert gpu.used == 0


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(
    "settings",
    [
        {"weighting": "alignment", "base_point": "authors", "temperature": 0.09},
        {"whitening": "paper", "shrinkage": 0.1, "strength": 0.8, "feasibility": "primitives"},
        {"gls_shrinkage": 0.3, "source": "texts"},
    ],
)
@pytest.mark.slow
def test_a_cell_gives_the_cpus_metrics(gpu, geometry, settings):
    inputs, settings = (
        make_embeddings(LABELS, geometry, width=16),
        Settings(geometry=geometry, **{"weighting": "uniform", "linear_penalty": 0.01} | settings),
    )
    evaluations = [Evaluation("czsl", method, world, (2,)) for method in METHODS for world in WORLDS]
    if not settings["feasibility"]:  # only the open world has that
        evaluations += [Evaluation("robustness", "gde_prim"), Evaluation("analysis", intrinsic_variance=True)]
    expected = [result.metrics for result in evaluate_cell(settings, evaluations, *inputs)]
    with gpu():
        found = evaluate_cell(settings, evaluations, *inputs, device="cuda")
    assert [result.metrics for result in found] == [pytest.approx(metrics, abs=1e-3) for metrics in expected]


@pytest.mark.parametrize(
    ("geometry", "method"), list(zip(GEOMETRIES, ("gls_pair", "int_prim", "fused_pair"), strict=True))
)
@pytest.mark.slow
def test_a_few_shot_cell_chooses_on_folds_as_on_the_cpu(gpu, geometry, method):
    inputs, evaluations = make_embeddings(LABELS, geometry, width=16), [Evaluation("czsl", method, "open")]
    settings = Settings(geometry=geometry, weighting="uniform", feasibility="primitives", shots=2, seed=0)
    (expected,) = evaluate_cell(settings, evaluations, *inputs)
    with gpu():
        (found,) = evaluate_cell(settings, evaluations, *inputs, device="cuda")
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-3) and found.chosen == pytest.approx(expected.chosen)


@pytest.mark.parametrize("kind", ["meru", "open_clip", "talk2dino", "clip", "siglip"])
def test_an_encoder_gives_the_cpus_vectors_in_every_mode(gpu, tmp_path, tiny_meru, tiny_clip, tiny_talk2dino, kind):
    keys = {"meru": tiny_meru, "open_clip": {"encoder": "open_clip", "name": tiny_clip}, "talk2dino": tiny_talk2dino}
    keys = keys.get(kind) or {"encoder": "transformers", "name": write_dual(tmp_path / "model", kind)}
    files, prompts = [*FILES[:6], b"junk", file_of(make_image(0))], ["a wet dog", "a wet cat"]
    on_cpu = embedder_of(tmp_path, **keys)
    images, texts = on_cpu.files(files), on_cpu.texts(prompts)
    with gpu():
        for decoder in ("pil", "uint8"):
            embedder = embedder_of(tmp_path, CUDA, **keys, decoder=decoder)
            assert embedder.profile().device == "cuda"
            for found in (embedder.files(files, precision, 10) for precision in PRECISIONS):
                lengths, exact = (np.linalg.norm(each.vectors, axis=1) for each in (found, images))
                assert found.rejected == images.rejected and abs(lengths / exact - 1).max() <= 0.02
                assert (np.vecdot(found.vectors, images.vectors) / lengths / exact).min() >= LEAST_COSINE
        assert not embedder.concerns
        np.testing.assert_allclose(embedder.texts(prompts).vectors, texts.vectors, atol=1e-4)


def test_a_cell_that_runs_out_of_memory_goes_on_smaller_and_then_on_the_cpu(monkeypatch):
    monkeypatch.setattr(matrices, "_ACCELERATOR_ELEMENTS", 1 << 20)
    inputs = make_embeddings(make_labels(attrs=25, objs=30), width=8)
    asked = (
        Settings(geometry="euclidean", weighting="uniform", whitening="none", base_point="weighted"),
        [Evaluation("czsl", "gde_pair", "open")],
    )

    def run(memory):
        with pretend_gpu(memory=memory) as gpu:
            fallback = MemoryFallback(CUDA)
            (result,) = fallback.run(lambda device: evaluate_cell(*asked, *inputs, device=str(device)))
            gc.collect()
            assert gpu.used == 0
        return result.metrics, fallback.notice, gpu.peak

    expected, notice, peak = run(1 << 30)
    assert notice is None
    assert run(peak // 2)[:2] == (
        pytest.approx(expected),
        "ran out of GPU memory, so it was computed in smaller blocks",
    )
    assert run(1000)[:2] == (pytest.approx(expected), "ran out of GPU memory, so it was computed on the CPU")


@pytest.mark.parametrize(
    "message", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"]
)
def test_only_a_lack_of_memory_is_tried_again(message):
    def work(device, error):
        if device.type == "cuda":
            raise error
        return device

    assert MemoryFallback(CUDA).run(partial(work, error=RuntimeError(message))) == CPU
    with pytest.raises(RuntimeError, match="illegal"):
        MemoryFallback(CUDA).run(partial(work, error=RuntimeError("CUDA error: an illegal memory access")))


@pytest.mark.parametrize(("room", "ending"), [(1 << 30, None), (1 << 20, "in smaller blocks"), (1 << 17, "on the CPU")])
def test_pooled_scoring_that_runs_out_of_memory_goes_on(tmp_path, tiny_talk2dino, room, ending):
    seen, pairs = np.arange(2000).reshape(40, 50) % 3 > 0, np.arange(len(FILES))
    texts = {"pair": TextTable(np.arange(2000), np.random.default_rng(0).normal(size=(2000, 24)).astype(np.float32))}
    questions = [(Evaluation("czsl", "zs_pair", "open"), np.ones_like(seen))]

    def scoring_on(device):
        patches = partial(embedder_of(tmp_path, device, **tiny_talk2dino).patches, precision="float32")
        return PatchScoring(patches, device, seen, questions, texts)

    images = (embedder := embedder_of(tmp_path, **tiny_talk2dino)).decode(FILES, embedder.rendering)
    (expected,) = scoring_on(CPU).observe(images, pairs)
    with pretend_gpu() as gpu:
        scoring = scoring_on(CUDA)
        gc.collect()
        gpu.memory = gpu.used + room
        (found,) = scoring.observe(images, pairs)
    assert scoring.fallback.notice == (ending and f"ran out of GPU memory, so it was computed {ending}")
    np.testing.assert_array_equal(found.unseen_pairs, expected.unseen_pairs)
    np.testing.assert_allclose(found.true_scores, expected.true_scores, atol=1e-5)


@pytest.mark.parametrize(("sabotage", "status"), [("", 0), ("gpu.METRIC_TOLERANCE = -1", 1)])
@pytest.mark.slow
def test_the_gpu_benchmark_runs_without_ray_or_model_libraries(sabotage, status):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["ray", "polars", "pydantic", "open_clip", "timm", "transformers"]))
from benchmarks import gpu
from tests.support.pretend_gpu import pretend_gpu
{sabotage}
with pretend_gpu():
    sys.exit(gpu.main(["--miniature"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert ("DIFFERS" in done.stdout) == bool(status) and "pooled" in done.stdout


def test_the_waits_for_the_device_do_not_grow_with_the_concepts():
    def waits(concepts):
        inputs = make_embeddings(make_labels(attrs=concepts, objs=concepts, most=2), "spherical")
        evaluations = [
            Evaluation("czsl", method, "open") for method in ("gde_pair", "gde_prim", "int_prim", "gls_pair")
        ]
        with pretend_gpu() as gpu:
            evaluate_cell(Settings(geometry="spherical", weighting="uniform"), evaluations, *inputs, device="cuda")
            return gpu.waits

    assert waits(60) - waits(6) < 60 - 6
