"""IMDB film reviews (Maas et al. 2011), each review's sentences shared among the clients."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, SkipValidation

from vfl_repro.data import limits
from vfl_repro.data.datasets.base import PublishedTask
from vfl_repro.data.downloads import Remote
from vfl_repro.data.names import require_classes
from vfl_repro.data.readers.reviews import read_reviews
from vfl_repro.data.shares import standardise
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.text_encoder import TextEncoder
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.records.notes import PARTIAL_DATA, STAND_IN, Note
from vfl_repro.support.cache import digest

REVIEWS = 50_000
CLASSES = ("negative", "positive")
DEFAULT_ENCODER = "google/bert_uncased_L-4_H-512_A-8"
SENTENCE_END = re.compile(
    r"<br\s*/?>|(?<=[.!?])(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bSt\.)(?<!\bvs\.)(?<!\bMrs\.)"
    r"(?<!\b[A-Za-z]\.)\s+|(?<=[.!?][\"')])\s+"
)


def share_sentences(text: str, clients: int) -> list[str]:
    """Consecutive runs of sentences. In a short review the last clients get none."""
    sentences = [part.strip() for part in SENTENCE_END.split(text) if part.strip()]
    runs = np.array_split(np.arange(len(sentences)), clients)
    return [" ".join(sentences[place] for place in run) for run in runs]


@dataclass(kw_only=True)
class Imdb(PublishedTask):
    """IMDB film reviews (Maas et al. 2011). Each client embeds its share of the sentences.

    An embedding is the mean of the encoder's last layer over at most 512 tokens, or zeros for a
    client with no sentence. They are cached every 512 texts, so an interrupted run continues.

    This class's default encoder has the paper's width, but is untested and may hold only pickled
    weights, which are never loaded. Convert a model that you trust once, and give its folder:

        from transformers import AutoModel, AutoTokenizer

        for part in (AutoModel, AutoTokenizer):
            part.from_pretrained("google/bert_uncased_L-4_H-512_A-8").save_pretrained("bert-512")

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The archive, its folder or a table. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: How many clients share each review.
        encoder: A Hugging Face model's name, or its folder.
        device: Where the encoder runs. A run passes its own.
    """

    clients: Annotated[int, Field(ge=1, le=100)] = 6
    encoder: SkipValidation[str | Path] = DEFAULT_ENCODER
    device: str = "auto"

    folders = ("imdb",)
    files = ("aclImdb_v1.tar.gz", "aclImdb", "imdb_subset.csv.gz")
    remotes = (
        Remote(
            "http://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz",
            "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe",
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.encoder, str | Path) or not self.encoder:
            raise UserError(
                f"dataset.encoder={self.encoder} is not valid. Give a name or a folder."
            )

    def load(self) -> VerticalData:
        path = self.locate()
        reviews = read_reviews(path)
        labels = np.array([review.label for review in reviews], dtype=np.int64)
        is_train = np.array([review.is_train for review in reviews], dtype=bool)
        require_classes([CLASSES[label] for label in np.unique(labels)], len(labels), str(path))
        notes: list[str] = []
        if len(reviews) != REVIEWS:
            notes.append(
                Note(
                    f"Not the complete IMDB: a sample of {len(reviews):,} of its "
                    f"{REVIEWS:,} reviews.",
                    PARTIAL_DATA,
                )
            )
        kept, sampled = self.subsample(labels, is_train)
        texts = np.array([review.text for review in reviews], dtype=object)[kept]
        labels = labels[kept]
        is_train = is_train[kept]
        rows = split_rows(labels, self.split_seed, is_train)
        notes += sampled
        if repeated := set(texts[is_train]) & set(texts[~is_train]):
            notes.append(
                f"{len(repeated)} reviews occur among both the training and the test reviews."
            )

        parts = np.array([share_sentences(text, self.clients) for text in texts], dtype=object)
        embeddings = self._embed(parts, path)
        shares = [standardise(embeddings[:, client], rows.train) for client in range(self.clients)]
        if self.encoder != DEFAULT_ENCODER:
            notes.append(self._stand_in(width=embeddings.shape[2]))
        clients = tuple(
            Client(f"part {number}", (f"part {number} of {self.clients} of a review's sentences",))
            for number in range(1, self.clients + 1)
        )
        train, validation, test = gather(shares, labels, rows)
        return VerticalData(
            name="imdb",
            train=train,
            validation=validation,
            test=test,
            clients=clients,
            class_names=CLASSES,
            checksum=digest(texts, labels, is_train),
            notes=tuple(notes),
        )

    def _stand_in(self, width: int) -> Note:
        folder = Path(self.encoder)
        name = folder.resolve().name if folder.is_dir() else self.encoder
        return Note(
            f"The encoder is {name}, {width} wide: a stand-in for the paper's 512-wide BERT.",
            STAND_IN,
        )

    def _embed(self, parts: np.ndarray, path: Path) -> np.ndarray:
        """(reviews, clients, width). A client without a sentence has NaN, which scaling makes 0."""
        spoken = parts != ""
        if not spoken.any():
            raise UserError(f"The reviews in {path} are empty. Check the file.")
        encoder = TextEncoder(str(self.encoder), self.device)
        width = encoder.embed(parts[spoken][:1].tolist()).shape[1]
        fix = "Use fewer clients or dataset.samples."
        limits.require_values(parts.size * width, "IMDB, once embedded,", fix)
        embeddings = np.full((*parts.shape, width), np.nan, dtype=np.float32)
        embeddings[spoken] = encoder.embed(parts[spoken].tolist())
        return embeddings
