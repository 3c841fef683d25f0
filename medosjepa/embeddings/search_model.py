"""Embedding a query of `search` exactly as the stored rows were embedded.

Another model's embedding would still find matches, and they would mean nothing. So the model is
checked: by its recorded hash, or else by encoding a stored frame again.
"""

from contextlib import suppress

import numpy as np

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import StrPath
from medosjepa.embeddings.embedding_rows import embed
from medosjepa.embeddings.search_index import SearchIndex
from medosjepa.video.frames import Pixels, Size
from medosjepa.video.tensors import to_tensor
from medosjepa.weights.encoders import open_encoder

_FEATURES = ("cls", "patch-mean")  # those that one picture has
_TRIED_ROWS = 5  # a source may have gone, or have been replaced since
_SAME = 0.9  # the similarity above which a frame that is encoded again counts as its row


class QueryModel:
    """The model of a file of embeddings. `model` gives it if the file does not, or it has moved."""

    def __init__(
        self, index: SearchIndex, model: StrPath | None, device: str | None, observer: Observer
    ) -> None:
        path = index.stored.path
        record = index.stored.record
        if record and record.features not in _FEATURES:
            raise UserError(
                f"{path} holds {record.features} features, which one picture does not have. Give "
                "VIDEO@TIME for one of its own rows, or encode with --features cls."
            )
        name = model or (record.model if record else None)
        if name is None:
            raise UserError(f"{path} does not record its model. Give that with --model.")
        try:
            self._encoder = open_encoder(name, observer)[0]
        except UserError as error:
            if model:
                raise
            raise UserError(f"{error} It made {path}. If it has moved, give --model.") from error
        if record and record.model_hash != self._encoder.identity():
            cause = f"{name} is another model" if model else "that has changed since"
            raise UserError(
                f"{path} was made by {record.model}, and {cause}. Give the weights that made it "
                "with --model, or encode again."
            )
        self._encoder.network.to(choose_device(device, observer.warn))
        self.size: Size = (self._encoder.image_size,) * 2
        self._features = record.features if record else _FEATURES[0]
        if not index.stored.is_as_written:
            self._check_against_rows(index, name, observer)

    @without_tf32()
    def embed(self, pixels: Pixels, features: str | None = None) -> np.ndarray:
        """The (width,) embedding of (H, W, 3) pixels at `size`."""
        images = to_tensor([pixels], self._encoder.device)
        return embed(self._encoder, images, features or self._features)[0]

    def _check_against_rows(self, index: SearchIndex, name: StrPath, observer: Observer) -> None:
        """Find which features give a stored row again. A model that gives none is refused."""
        path = index.stored.path
        remedy = "Give the model that made it. The starter of older files is now called starter-1."
        width = len(self.embed(np.zeros((*self.size, 3), np.uint8)))
        if width != index.width:
            raise UserError(f"{name} gives {width} values, and {path} has {index.width}. {remedy}")
        compared = 0
        for row in evenly_spaced(len(index.times), _TRIED_ROWS):
            with suppress(UserError, OSError):
                pixels = index.frame(row).pixels(self.size)
                compared += 1
                scores = {f: index.similarity.to_row(self.embed(pixels, f), row) for f in _FEATURES}
                best = max(scores, key=scores.__getitem__)
                if scores[best] > _SAME:
                    self._features = best
                    return
        problem = f"{name} does not give the rows of {path} from their frames."
        if index.stored.record:  # the model is the right one, by its hash
            if compared:
                observer.warn(f"{problem} If their values were changed, the matches mean little.")
        elif compared:
            raise UserError(f"{problem} {remedy}")
        else:
            observer.warn(
                f"The sources of {path} cannot be read here, so it is taken on trust that it "
                f"holds the {self._features} features of {name}."
            )
