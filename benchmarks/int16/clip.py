"""OpenAI's CLIP ViT-L/14 as a plug-in encoder, for embedding the benchmarks where there is only a CPU with AVX2.

The linear layers of the image tower round their inputs and weights to 16-bit integers. All else is open_clip's model in
float32. It needs a C compiler. `python -m benchmarks.int16.check` compares it with the `open_clip` encoder.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import open_clip
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention, silu

from tasks.encoders.running.threads import thread_pool

ROWS, COLUMNS, DEPTH = 4, 16, 512  # as in product.c
QUICK_GELU = 1.702  # QuickGELU is silu(1.702 x) / 1.702, and the layers on either side take over both factors


def compiled(source: Path) -> ctypes.CDLL:
    """Compile product.c, and load it."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-mavx2", "-mfma", "-fopenmp-simd", "-fno-strict-aliasing", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/product.so", "-lm"], check=True)
        return ctypes.CDLL(f"{folder}/product.so")


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


class _Rounded(ctypes.Structure):
    """A matrix whose rows are rounded to integers."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("whole", "steps", "excess")]

    def __init__(self, library: ctypes.CDLL, matrix: Tensor) -> None:
        matrix, (rows, depth) = matrix.float().contiguous(), matrix.shape
        self.padded = rows + -rows % ROWS
        self.entries, self.by_row = torch.empty(self.padded * depth, dtype=torch.int16), torch.zeros(2, self.padded)
        super().__init__(*map(_address, (self.entries, *self.by_row)))
        library.round_rows(_address(matrix), rows, self.padded, depth, self)


class Linear:
    """A linear layer that multiplies in 16-bit integers."""

    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor) -> None:
        self._width, self._depth = weight.shape
        assert self._width % COLUMNS == 0 and self._depth % DEPTH == 0
        self._library, self._weight, self._bias = library, _Rounded(library, weight), bias.float().contiguous()
        entries = self._weight.entries
        entries.copy_(entries.view(-1, COLUMNS // ROWS, DEPTH // 4, ROWS, 2, 2).permute(0, 2, 4, 1, 3, 5).flatten())

    def __call__(self, rows: Tensor) -> Tensor:
        assert rows.shape[1] == self._depth
        given = _Rounded(self._library, rows)
        result = torch.empty(given.padded, self._width)
        self._library.product(
            given, given.padded, self._depth, self._weight, _address(self._bias), self._width, _address(result)
        )
        return result[: len(rows)]


class Block:
    """One of open_clip's blocks with QuickGELU, for the `(tokens, width)` states of one image."""

    def __init__(self, library: ctypes.CDLL, block: nn.Module) -> None:
        attention, widen, narrow = block.attn, block.mlp.c_fc, block.mlp.c_proj
        self._heads, self._norms = attention.num_heads, (block.ln_1, block.ln_2)
        self._project = Linear(library, attention.in_proj_weight, attention.in_proj_bias)
        self._mix = Linear(library, attention.out_proj.weight, attention.out_proj.bias)
        self._widen = Linear(library, widen.weight * QUICK_GELU, widen.bias * QUICK_GELU)
        self._narrow = Linear(library, narrow.weight / QUICK_GELU, narrow.bias)

    def __call__(self, states: Tensor) -> Tensor:
        projected = self._project(self._norms[0](states)).view(1, len(states), 3, self._heads, -1)
        attended = scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4))
        states = self._mix(attended[0].transpose(0, 1).flatten(1)).add_(states)
        return self._narrow(silu(self._widen(self._norms[1](states)), inplace=True)).add_(states)


class Int16Clip:
    """The plug-in. `kernel` is the path of product.c, which as an option becomes part of the cache key."""

    geometry = "spherical"

    @torch.no_grad()
    def __init__(self, device: torch.device, kernel: Path) -> None:
        self._model = open_clip.create_model("ViT-L-14-quickgelu", pretrained="openai").eval()
        self._tokenizer = open_clip.get_tokenizer("ViT-L-14")
        self._blocks = list(map(partial(Block, compiled(kernel)), self._model.visual.transformer.resblocks))
        self._cores = thread_pool(torch.get_num_threads())  # each image has one core

    def encode_texts(self, prompts: list[str]) -> Tensor:
        return self._model.encode_text(self._tokenizer(prompts))

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.encode_layers(pixels, [])[0]

    def encode_layers(self, pixels: Tensor, layers: Sequence[int]) -> list[Tensor]:
        images = self._cores.map(partial(self._one_image, layers=layers), pixels)
        return [torch.stack(vectors) for vectors in zip(*images, strict=True)]

    @torch.inference_mode()
    def _one_image(self, pixels: Tensor, layers: Sequence[int]) -> list[Tensor]:
        tower, pooled = self._model.visual, {}
        states = tower._embeds(pixels[None])[0]
        for number, block in enumerate(self._blocks, 1):
            states = block(states)
            if number in layers:
                pooled[number] = layer_norm(states[1:], states.shape[1:]).mean(dim=0)
        return [tower.ln_post(states[0]) @ tower.proj, *(pooled[number] for number in layers)]
