import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from vfl_repro.data import Imdb, text_encoder
from vfl_repro.data.datasets.imdb import share_sentences
from vfl_repro.data.readers.reviews import read_reviews
from vfl_repro.data.text_encoder import TextEncoder
from vfl_repro.errors import UserError

WORDS = ["good", "bad", "film", "plot", "very", "."]
REVIEWS = pd.DataFrame(
    [
        (f"{word} film.<br /><br />{'very ' * number}{word} plot.", label, split)
        for label, word in enumerate(["bad", "good"])
        for number, split in enumerate(["train"] * 10 + ["test"] * 3)
    ],
    columns=["text", "label", "split"],
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of an untrained BERT, 8 wide."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("tiny")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=1, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(config).save_pretrained(folder)
    return folder


def test_sentences_are_shared_evenly_and_in_order():
    text = 'Mr. Lee acts. Why?! "No." It is 3.5 hours<br /><br />The end'
    assert share_sentences(text, 3) == ["Mr. Lee acts. Why?!", '"No." It is 3.5 hours', "The end"]
    assert share_sentences("One.", 3) == ["One.", "", ""]


def test_the_archive_reads_like_the_table(tiny, site, tar_of, write, monkeypatch, assert_same):
    files = {
        f"aclImdb/{row.split}/{['neg', 'pos'][row.label]}/{row.Index}_1.txt": row.text.encode()
        for row in REVIEWS[::-1].itertuples()
    }
    files["aclImdb/train/unsup/0_0.txt"] = b"No label."
    monkeypatch.setattr(Imdb, "remotes", (site.publish("aclImdb_v1.tar.gz", tar_of(files)),))
    data = Imdb(encoder=tiny, clients=3).load()
    assert_same(data, Imdb(path=write(REVIEWS.to_csv()), encoder=tiny, clients=3).load())
    assert [share.shape for share in data.test.features] == [(6, 8)] * 3
    assert data.test.features[1].any()
    assert not data.test.features[2].any()  # no review has a third sentence
    assert "a sample of 26" in data.notes[0]
    assert "8 wide: a stand-in" in data.notes[-1]


def test_an_embedding_does_not_depend_on_its_batch(tiny):
    encoder = TextEncoder(str(tiny))
    together = encoder.embed(["very " * 99, "good film", "bad", "good film"])
    np.testing.assert_allclose(together[2], encoder.embed(["bad"])[0], atol=1e-5)
    np.testing.assert_array_equal(together[1], together[3])
    assert not np.allclose(together[1], together[2])


def test_an_interrupted_run_resumes_and_a_finished_one_loads_no_model(tiny, monkeypatch):
    monkeypatch.setattr(text_encoder, "TEXTS_PER_ENTRY", 2)
    run, calls = TextEncoder._run, []

    def interrupted(self, texts):
        calls.append(texts)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run(self, texts)

    monkeypatch.setattr(TextEncoder, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        TextEncoder(str(tiny)).embed(WORDS)
    resumed = TextEncoder(str(tiny)).embed(WORDS)
    np.testing.assert_array_equal(TextEncoder(str(tiny)).embed(WORDS), resumed)
    assert calls == [[".", "bad"], ["film", "good"], ["film", "good"], ["plot", "very"]]


def test_embeddings_are_kept_by_content_and_not_by_time_or_device(tiny, tmp_path, monkeypatch):
    folder, run, calls = shutil.copytree(tiny, tmp_path / "encoder"), TextEncoder._run, []
    monkeypatch.setattr(TextEncoder, "_run", lambda *given: calls.append(1) or run(*given))
    first = TextEncoder(str(tiny), "cpu").embed(["good"])
    np.testing.assert_array_equal(TextEncoder(str(folder), "cuda:99").embed(["good"]), first)
    assert len(calls) == 1
    assert (TextEncoder(str(folder)).embed(["bad"]) != first).any()
    weights = folder / "model.safetensors"
    stamp, arrays = weights.stat(), load_file(weights)
    save_file({name: 2 * array for name, array in arrays.items()}, weights, {"format": "pt"})
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert (TextEncoder(str(folder)).embed(["good"]) != first).any()


def test_the_encoder_runs_on_the_chosen_device(tiny, write):
    with pytest.raises(UserError, match="device=cuda:99 is not available"):
        Imdb(path=write(REVIEWS.to_csv()), encoder=tiny, device="cuda:99").load()


def test_pickled_or_damaged_weights_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "encoder")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(UserError, match="cannot be used"):
        TextEncoder(str(folder)).embed(["good"])
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights are never loaded"):
        TextEncoder(str(folder))
    with pytest.raises(UserError, match=r"no folder.*dataset\.encoder"):
        TextEncoder(str(tmp_path / "absent"))


def test_the_default_encoder_loads_and_puts_like_reviews_together():
    keys = yaml.safe_load((Path(__file__).parents[3] / "conf/dataset/imdb.yaml").read_text())
    try:
        encoder = TextEncoder(keys["encoder"])
    except UserError as error:
        if "download failed" not in str(error):
            raise
        pytest.skip(str(error))
    vectors = encoder.embed(
        ["A wonderful film.", "This movie was great.", "The tax is due in May."]
    )
    assert vectors.shape == (3, 384)
    likeness = np.corrcoef(vectors)
    assert likeness[0, 1] > likeness[0, 2] + 0.3


def test_labels_and_splits_may_be_spelt_loosely(write):
    loose = REVIEWS.assign(
        label=REVIEWS.label.map("{:.0E}".format), split=REVIEWS.split.str.upper()
    )
    assert read_reviews(write(loose.to_csv())) == read_reviews(write(REVIEWS.to_csv(), "plain"))


def test_an_unknown_label_is_named(write):
    with pytest.raises(UserError, match="line 2, column 'label': '7'"):
        read_reviews(write(REVIEWS.assign(label=7).to_csv()))


def test_the_real_reviews(shared_data):
    reviews = read_reviews(shared_data / "imdb/imdb_subset.csv.gz")
    assert len(reviews) == 10_000
    assert (sum(r.is_train for r in reviews), sum(r.label for r in reviews)) == (8000, 5000)
