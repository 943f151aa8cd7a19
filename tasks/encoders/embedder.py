"""From the bytes of image files to stored vectors."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from tasks.encoders.interface import Embedded, Encoder, Mode, Profile, flawed_rows
from tasks.errors import first_line

_BATCH_SIZES = {"cpu": 4, "cuda": 64}


class Embedder:
    """Feeds an encoder."""

    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self._encoder, self._device = encoder, device

    def profile(self) -> Profile:
        """The mode that suits this device."""
        return Profile(Mode())

    @torch.inference_mode()
    def images(self, files: Sequence[bytes], mode: Mode) -> Embedded:
        """Embed image files."""
        inputs, rejected = {}, {}
        for place, file in enumerate(files):
            try:
                image = Image.open(io.BytesIO(file)).convert("RGB")
            except Exception as error:  # each of PIL's decoders raises errors of its own
                rejected[place] = f"is unreadable ({first_line(error)})"
            else:
                inputs[place] = self._encoder.transform(image)
        if not inputs:
            return Embedded(np.empty((0, 0), np.float32), rejected)
        batches = torch.stack(list(inputs.values())).split(_BATCH_SIZES[self._device.type])
        vectors = torch.cat([self._encoder.encode_images(batch.to(self._device)) for batch in batches]).cpu().numpy()
        places, flaws = list(inputs), flawed_rows(vectors)
        rejected |= {places[row]: f"has an embedding that {flaw}" for row, flaw in flaws.items()}
        return Embedded(np.delete(vectors, list(flaws), axis=0), rejected)
