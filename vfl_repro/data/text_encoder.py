"""Embeddings of texts from a frozen transformer, computed once and kept."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from vfl_repro.errors import UserError
from vfl_repro.support.cache import Arrays, cached_arrays, digest
from vfl_repro.support.files import sha256
from vfl_repro.support.progress import progress

METHOD = "mean of the last layer, at most 512 tokens"  # part of the cache key
MAX_TOKENS = 512
TEXTS_PER_ENTRY = 512  # what an interrupted run loses at most
TOKENS_PER_BATCH = 2048
WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
NEEDED = (WEIGHTS, ("config.json",), ("tokenizer.json", "vocab.txt", "spiece.model"))
# The files that decide an embedding: weights, settings, and the kinds of vocabulary.
CONTENT = (".safetensors", ".json", ".txt", ".model", ".codes", ".spm", ".tiktoken", ".tokenizer")
OTHER_ENCODER = (
    "Set dataset.encoder to a folder or a Hugging Face model with safetensors weights, such as "
    "sentence-transformers/all-MiniLM-L6-v2."
)


class TextEncoder:
    """A model by its Hugging Face name or its folder. Neither pickles nor its own code are run."""

    def __init__(self, name: str, device: str = "auto") -> None:
        self.name = name
        self.device = device
        self.folder = _find(name)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, width). Texts of like length go together, so that little is padding."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        fingerprint = _fingerprint(self.folder)
        parts = []
        with progress("Embedding texts", len(distinct)) as advance:
            for start in range(0, len(distinct), TEXTS_PER_ENTRY):
                part = distinct[start : start + TEXTS_PER_ENTRY]
                key = digest(METHOD, fingerprint, part)
                parts.append(cached_arrays("embeddings", key, partial(self._run, part))["vectors"])
                advance(len(part))
        places = {text: place for place, text in enumerate(distinct)}
        return np.concatenate(parts)[[places[text] for text in texts]]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModel, AutoTokenizer

        from vfl_repro.support.runtime import choose_device

        device = choose_device(self.device)
        options = {"local_files_only": True, "trust_remote_code": False}
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, **options)
            with torch.random.fork_rng(devices=[]):  # an unused pooler may be drawn at random
                model, report = AutoModel.from_pretrained(
                    self.folder,
                    use_safetensors=True,
                    dtype=torch.float32,
                    output_loading_info=True,
                    **options,
                )
        except Exception as error:  # transformers raises many kinds on a damaged folder
            raise _unusable(self.name, error) from error
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise _unusable(self.name, f"it has no weights for {missing[0]}")
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise _unusable(self.name, "it has no vocabulary")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = "right"
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        return tokenizer, model.to(device).eval()

    def _run(self, texts: list[str]) -> Arrays:
        import torch

        from vfl_repro.support.runtime import full_precision

        tokenizer, model = self._loaded
        positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
        longest = min(MAX_TOKENS, tokenizer.model_max_length, positions)
        tokens = tokenizer(texts, truncation=True, max_length=longest)["input_ids"]
        waiting = sorted(range(len(texts)), key=lambda place: -len(tokens[place]))
        vectors = np.empty((len(texts), model.config.hidden_size), dtype=np.float32)
        while waiting:
            count = TOKENS_PER_BATCH // max(1, len(tokens[waiting[0]]))
            places = waiting[:count]
            waiting = waiting[count:]
            chosen = [tokens[place] for place in places]
            batch = tokenizer.pad({"input_ids": chosen}, return_tensors="pt").to(model.device)
            with torch.inference_mode(), full_precision():  # one entry serves every device
                mask = batch["attention_mask"][..., None]
                total = (model(**batch).last_hidden_state * mask).sum(dim=1)
                vectors[places] = (total / mask.sum(dim=1).clamp(min=1)).cpu().numpy()
        if not np.isfinite(vectors).all():
            raise _unusable(self.name, "it returns NaN")
        return {"vectors": vectors}


def _find(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _fetch(name)
    if not any((folder / file).exists() for file in WEIGHTS):
        raise _unusable(name, "it has no model.safetensors, and pickled weights are never loaded")
    return folder


def _fetch(name: str) -> Path:
    """A model's folder in Hugging Face's cache. One that is complete there needs no network."""
    from huggingface_hub import snapshot_download

    wanted = ["model*.safetensors", "*.json", "*.txt", "*.model"]
    download = partial(snapshot_download, name, allow_patterns=wanted, ignore_patterns="*/*")
    with suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True))
        if all(any((folder / file).exists() for file in files) for files in NEEDED):
            return folder
    try:
        return Path(download())
    except Exception as error:  # the hub's errors have no common base
        raise _unusable(name, f"it is no folder, and the download failed: {error}") from error


def _fingerprint(folder: Path) -> list[str]:
    paths = sorted(folder.iterdir())
    return [sha256(path) for path in paths if path.suffix in CONTENT and path.is_file()]


def _unusable(name: str, cause: object) -> UserError:
    brief = shorten(str(cause), 200, placeholder=" …").rstrip(".")
    return UserError(f"The text encoder {name} cannot be used: {brief}. {OTHER_ENCODER}")
