"""Embedding a query of `search` exactly as the stored rows were embedded.

Another model's embedding would still find matches, and they would mean nothing. So the model is
checked: by its recorded hash, or else by encoding a stored frame again.
"""

from contextlib import suppress

import numpy as np

from medosjepa.compute.devices import without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import StrPath
from medosjepa.embeddings.search_index import SearchIndex
from medosjepa.features.extraction import embed
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.video.decoding.seeking import TimedFrame
from medosjepa.video.frames import Pixels

PICTURE_FEATURES = ("cls", "patch-mean")  # those that one picture has
_TRIED_ROWS = 5  # a source may have gone, or have been replaced since
_SAME = 0.9  # the similarity above which a frame that is encoded again counts as its row


class QueryModel:
    """The encoder that made a file of embeddings. Messages call it `name`."""

    def __init__(
        self, index: SearchIndex, encoder: FrozenEncoder, name: StrPath, observer: Observer
    ) -> None:
        self._encoder = encoder
        self._size = (encoder.image_size, encoder.image_size)
        self._features = index.stored.record.features if index.stored.record else "cls"
        if not index.stored.is_as_written:
            self._check_against_rows(index, name, observer)

    def embed(self, frame: TimedFrame) -> np.ndarray:
        """A frame's (width,) embedding."""
        return self._embed(frame.pixels(self._size), self._features)

    @without_tf32()
    def _embed(self, pixels: Pixels, features: str) -> np.ndarray:
        return embed(self._encoder, features, [pixels])[0]

    def _check_against_rows(self, index: SearchIndex, name: StrPath, observer: Observer) -> None:
        """Find which features reproduce a stored row. If none do, the model is refused."""
        path = index.stored.path
        remedy = "Give the model that made it. The starter of older files is now called starter-1."
        width = len(self._embed(np.zeros((*self._size, 3), np.uint8), self._features))
        if width != index.width:
            raise UserError(f"{name} gives {width} values, and {path} has {index.width}. {remedy}")
        compared = 0
        for row in evenly_spaced(len(index.times), _TRIED_ROWS):
            with suppress(UserError, OSError):
                pixels = index.frame(row).pixels(self._size)
                compared += 1
                scores = {
                    f: index.similarity.to_row(self._embed(pixels, f), row)
                    for f in PICTURE_FEATURES
                }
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
