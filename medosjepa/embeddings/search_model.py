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
from medosjepa.embeddings.search_job import Embed
from medosjepa.features.extraction import embed
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.video.frames import Pixels

PICTURE_FEATURES = ("cls", "patch-mean")  # those that one picture has
_TRIED_ROWS = 5  # a source may have gone, or have been replaced since
_SAME = 0.9  # the similarity above which a frame that is encoded again counts as its row


def query_embedder(
    index: SearchIndex, encoder: FrozenEncoder, name: StrPath, observer: Observer
) -> Embed:
    """Embeds a frame with the encoder that made the file. Messages call that encoder `name`."""
    record = index.stored.record
    features = record.features if record else "cls"
    if not index.stored.is_as_written:
        features = _features_of_rows(index, encoder, features, name, observer)
    return lambda frame: _embed(encoder, features, frame.pixels((encoder.image_size,) * 2))


@without_tf32()
def _embed(encoder: FrozenEncoder, features: str, pixels: Pixels) -> np.ndarray:
    return embed(encoder, features, [pixels])[0]


def _features_of_rows(
    index: SearchIndex, encoder: FrozenEncoder, assumed: str, name: StrPath, observer: Observer
) -> str:
    """The features that reproduce a stored row, or else `assumed`. A wrong model is refused."""
    path = index.stored.path
    size = (encoder.image_size, encoder.image_size)
    remedy = "Give the model that made it. The starter of older files is now called starter-1."
    width = len(_embed(encoder, assumed, np.zeros((*size, 3), np.uint8)))
    if width != index.width:
        raise UserError(f"{name} gives {width} values, and {path} has {index.width}. {remedy}")
    compared = 0
    for row in evenly_spaced(len(index.times), _TRIED_ROWS):
        with suppress(UserError, OSError):
            pixels = index.frame(row).pixels(size)
            compared += 1
            scores = {
                features: index.similarity.to_row(_embed(encoder, features, pixels), row)
                for features in PICTURE_FEATURES
            }
            best = max(scores, key=scores.__getitem__)
            if scores[best] > _SAME:
                return best
    problem = f"{name} does not give the rows of {path} from their frames."
    if index.stored.record:  # the model is the right one, by its hash
        if compared:
            observer.warn(f"{problem} If their values were changed, the matches mean little.")
    elif compared:
        raise UserError(f"{problem} {remedy}")
    else:
        observer.warn(
            f"The sources of {path} cannot be read here, so it is taken on trust that it holds "
            f"the {assumed} features of {name}."
        )
    return assumed
