"""Two programs that a researcher might write to embed a folder of JPEG files with open_clip models.

    python -m benchmarks.peers loader|ray-data FOLDER OUTPUT.npy MODEL_FOLDER...

`loader` uses torch's `DataLoader`, and `ray-data` Ray Data. Both decode each image once with the paper's preprocessing,
load the image towers straight onto the device, and compute in float16 on a GPU and float32 on a CPU.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def pixels_of(path: str) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB").resize((256, 256), Image.BICUBIC).crop((16, 16, 240, 240)))


class Towers:
    """Image towers that embed a batch of pixels, with their vectors side by side."""

    def __init__(self, folders: Sequence[str]) -> None:
        import open_clip
        import torch
        from safetensors import safe_open

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.dtype, self.towers = torch.float16 if self.device == "cuda" else torch.float32, []
        for folder in map(Path, folders):
            config = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]
            with torch.device("meta"):
                tower = open_clip.CLIP(**config).visual.eval()
            with safe_open(folder / "open_clip_model.safetensors", "pt", device=self.device) as file:
                weights = {name: file.get_tensor(f"visual.{name}").to(self.dtype) for name in tower.state_dict()}
            tower.load_state_dict(weights, assign=True)
            self.towers.append(tower)

    def __call__(self, batch: dict) -> dict:
        import torch

        with torch.inference_mode():
            levels = torch.as_tensor(batch["pixels"]).to(self.device, non_blocking=True) / 255
            inputs = ((levels - levels.new_tensor(MEAN)) / levels.new_tensor(STD)).permute(0, 3, 1, 2).to(self.dtype)
            vectors = torch.cat([tower(inputs) for tower in self.towers], dim=1)
        return {"row": np.asarray(batch["row"]), "vectors": vectors.float().cpu().numpy()}


def with_loader(paths: list[str], folders: Sequence[str]) -> list[dict]:
    import torch

    def collate(rows: list[int]) -> dict:
        return {"row": rows, "pixels": torch.from_numpy(np.stack([pixels_of(paths[row]) for row in rows]))}

    towers, cores = Towers(folders), len(os.sched_getaffinity(0))
    on_gpu = towers.device == "cuda"
    options = {"batch_size": 256 if on_gpu else 16, "num_workers": max(cores - 2, 1), "pin_memory": on_gpu}
    return list(map(towers, torch.utils.data.DataLoader(range(len(paths)), collate_fn=collate, **options)))


def with_ray_data(paths: list[str], folders: Sequence[str]) -> list[dict]:
    from orchestrator.execution.startup import embedded_ray

    def decode(batch: dict) -> dict:
        return {"row": batch["id"], "pixels": np.stack([pixels_of(paths[row]) for row in batch["id"]])}

    with embedded_ray(include_dashboard=False):
        import ray

        gpus, cores = (int(ray.cluster_resources().get(name, 0)) for name in ("GPU", "CPU"))
        size = 256 if gpus else 16
        ray.data.DataContext.get_current().enable_progress_bars = False
        pixels = ray.data.range(len(paths), override_num_blocks=-(-len(paths) // size)).map_batches(decode)
        vectors = pixels.map_batches(
            Towers,
            fn_constructor_args=[folders],
            batch_size=size,
            num_gpus=min(gpus, 1),
            num_cpus=0,
            runtime_env={"env_vars": {"OMP_NUM_THREADS": str(cores)}},
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        return list(vectors.iter_batches(batch_size=None))


if __name__ == "__main__":
    way, images, output, *models = sys.argv[1:]
    files = [str(path) for path in sorted(Path(images).glob("*.jpg"), key=lambda path: int(path.stem))]
    batches = {"loader": with_loader, "ray-data": with_ray_data}[way](files, models)
    order = np.concatenate([batch["row"] for batch in batches]).argsort()
    np.save(output, np.concatenate([batch["vectors"] for batch in batches])[order])
