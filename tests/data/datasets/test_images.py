import gzip
import hashlib
import io
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from vfl_repro.data import (
    Cifar10,
    Cifar100,
    Digits,
    FashionMnist,
    ImageFolder,
    Linnaeus5,
    limits,
)
from vfl_repro.data.datasets import images as fashion_mnist
from vfl_repro.errors import UserError

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (60, 28, 28), dtype=np.uint8)
COLOUR = RNG.integers(0, 256, (60, 3, 32, 32), dtype=np.uint8)
LABELS = (np.arange(60) % 10).astype(np.uint8)


def test_digits_gives_each_client_one_pixel_column():
    data = Digits().load()
    assert [len(split) for split in (data.train, data.validation, data.test)] == [1078, 270, 449]
    assert [share.shape for share in data.test.features] == [(449, 1, 8, 1)] * 8
    assert (data.train.features[3].min(), data.train.features[3].max()) == (-1, 1)


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return gzip.compress(header + array.tobytes(), mtime=0)


IDX_FILES = {
    "train-images-idx3-ubyte": idx(GREY[:50]),
    "train-labels-idx1-ubyte": idx(LABELS[:50]),
    "t10k-images-idx3-ubyte": idx(GREY[50:]),
    "t10k-labels-idx1-ubyte": idx(LABELS[50:]),
}


@pytest.fixture
def fashion(write, tmp_path):
    for name, content in IDX_FILES.items():
        write(content, f"fashion_mnist/{name}.gz")
    return tmp_path / "fashion_mnist"


@pytest.mark.parametrize(
    ("layout", "clients", "shape", "axis"),
    [
        ("columns", 7, (1, 28, 4), 3),
        ("columns", 28, (1, 28, 1), 3),
        ("rows", 5, (1, 6, 28), 2),
        ("pixels", 16, (49,), 1),
    ],
)
def test_the_shares_of_a_layout_make_up_the_image(fashion, layout, clients, shape, axis):
    test = FashionMnist(path=fashion, layout=layout, clients=clients).load().test
    assert (len(test.features), test.features[0].shape[1:]) == (clients, shape)
    joined = np.concatenate(test.features, axis).reshape(10, 28, 28)
    np.testing.assert_allclose(joined, GREY[50 + test.labels] / 127.5 - 1, atol=1e-6)


def test_fashion_mnist_is_downloaded_or_found_under_the_root(
    fashion, site, monkeypatch, assert_same
):
    site.files = {f"{name}.gz": content for name, content in IDX_FILES.items()}
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in IDX_FILES.items()}
    monkeypatch.setattr(fashion_mnist, "FASHION_MIRRORS", (site.url,))
    monkeypatch.setattr(fashion_mnist, "FASHION_SHA256", sums)
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", fashion / "absent")
    assert_same(FashionMnist().load(), FashionMnist(root=fashion.parent).load())
    assert len(site.requests) == 4


def test_mistakes_with_fashion_mnist_name_their_cause(fashion):
    with pytest.raises(UserError, match=r"more than the 28 columns.*layout=pixels"):
        FashionMnist(path=fashion, clients=29).load()
    file = fashion / "t10k-images-idx3-ubyte.gz"
    whole = file.read_bytes()
    for content in (whole[:-99], gzip.decompress(whole)[:-99]):
        file.write_bytes(content)
        with pytest.raises(UserError, match=r"t10k-images.*truncated"):
            FashionMnist(path=fashion).load()
    file.unlink()
    with pytest.raises(UserError, match="has no t10k-images"):
        FashionMnist(path=fashion).load()


def test_the_complete_fashion_mnist():
    if not fashion_mnist.DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's package dataset-fashion-mnist")
    data = FashionMnist().load()
    for split, each in ((data.train, 5500), (data.validation, 500), (data.test, 1000)):
        assert np.bincount(split.labels).tolist() == [each] * 10
    assert data.notes == ()


def test_cifar10_reads_alike_from_its_archive_and_from_numpy(
    site, tar_of, tmp_path, monkeypatch, assert_same
):
    records = np.column_stack([LABELS, COLOUR.reshape(60, -1)]).reshape(6, -1)
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    files = {f"cifar-10-batches-bin/{n}": r.tobytes() for n, r in zip(names, records, strict=True)}
    files["cifar-10-batches-bin/batches.meta.txt"] = "\n".join("abcdefghij").encode()
    monkeypatch.setattr(Cifar10, "remotes", (site.publish("cifar.tar.gz", tar_of(files)),))
    arrays = {"labels": LABELS, "class_names": list("abcdefghij"), "is_train": np.arange(60) < 50}
    np.savez(tmp_path / "c.npz", images=COLOUR.transpose(0, 2, 3, 1), **arrays)
    np.testing.assert_array_equal(Cifar10().load_images().images, COLOUR)
    data = Cifar10().load()
    assert_same(data, Cifar10(path=tmp_path / "c.npz").load())
    assert [share.shape for share in data.test.features] == [(10, 3, 4, 32)] * 8
    with pytest.raises(UserError, match="not CIFAR-100"):
        Cifar100(path=tmp_path / "c.npz").load()


def test_cifar100_takes_the_fine_label(write):
    records = np.column_stack([LABELS * 0, LABELS + 90, COLOUR.reshape(60, -1)])
    write(records[:50].tobytes(), "cifar-100-binary/train.bin")
    test = write(records[50:].tobytes(), "cifar-100-binary/test.bin")
    np.testing.assert_array_equal(Cifar100(path=test.parent).load_images().labels, LABELS + 90)
    test.write_bytes(records[50:].tobytes()[:-1])
    with pytest.raises(UserError, match="truncated"):
        Cifar100(path=test.parent).load_images()


def test_pickles_are_never_loaded(write, tar_of, tmp_path):
    with pytest.raises(UserError, match="binary version"):
        Cifar10(path=write(tar_of({"cifar-10-batches-py/data_batch_1": b"\x80"}))).load()
    keys = ("images", "labels", "class_names", "is_train")
    np.savez(tmp_path / "c.npz", **dict.fromkeys(keys, np.array([{}])))
    with pytest.raises(UserError, match="without pickles"):
        Cifar10(path=tmp_path / "c.npz").load()


def test_the_cifar_samples_are_named(shared_data):
    images = Cifar100(root=shared_data).load_images()
    assert (images.images.shape, images.is_train.sum()) == ((3500, 3, 32, 32), 2500)
    assert "Not the complete CIFAR-100" in images.notes[0]


def png(array):
    content = io.BytesIO()
    Image.fromarray(array).save(content, "PNG")
    return content.getvalue()


@pytest.fixture
def folder(write, tmp_path):
    def folder(*places):
        for number, image in enumerate(COLOUR[:20]):
            place = places[number * len(places) // 20]
            write(png(image.transpose(1, 2, 0)), f"photos/{place}/{number:02}.PNG")
        write(b"junk", f"photos/{places[0]}/._00.PNG")
        return tmp_path / "photos"

    return folder


def test_a_plain_folder_is_all_training_images_and_is_split_for_evasion(folder, assert_same):
    path = folder("cat", "dog")
    images = ImageFolder(path=path).load_images()
    np.testing.assert_array_equal(images.images, COLOUR[:20])
    assert (images.class_names, images.is_train.all()) == (("cat", "dog"), True)
    data = ImageFolder(path=path).load()
    assert (len(data.train), len(data.validation), len(data.test)) == (12, 3, 5)
    zipped = shutil.make_archive(path, "zip", path.parent, path.name)
    assert_same(data, ImageFolder(path=zipped).load())


def test_split_folders_are_kept_and_a_stand_in_is_named(folder):
    images = Linnaeus5(path=folder("Test/a", "Test/b", "train/a", "train/b"), size=16).load_images()
    assert images.is_train.tolist() == [False] * 10 + [True] * 10
    assert images.images.shape == (20, 3, 16, 16)
    assert "stand-in, not Linnaeus 5" in images.notes[-1]
    with pytest.raises(UserError, match="RAR"):
        Linnaeus5().load()


def test_deep_and_transparent_images_read_as_they_look(write, tmp_path):
    write(png(GREY[0].astype(np.uint16) * 257), "photos/a/deep.png")
    write(png(np.zeros((28, 28, 4), np.uint8)), "photos/b/clear.png")
    deep, clear = ImageFolder(path=tmp_path / "photos").load_images().images
    assert (deep == GREY[0]).all()
    assert (clear == 255).all()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dog/odd.png", png(GREY[0]), "mixed sizes: dog/odd.png is 28×28"),
        ("dog/odd.png", b"text", "odd.png is not a readable image"),
        ("dog/odd.png", png(COLOUR[0, 0])[:200], "odd.png.*truncated"),
        ("odd.png", png(COLOUR[0, 0]), "odd.png .* no class's folder"),
    ],
    ids=["size", "unreadable", "truncated", "loose"],
)
def test_a_bad_image_is_named(folder, write, name, content, message):
    write(content, f"photos/{name}")
    with pytest.raises(UserError, match=message):
        ImageFolder(path=folder("cat", "dog")).load_images()


def test_one_class_and_too_many_pixels_are_refused(folder, monkeypatch):
    path = folder("cat")
    with pytest.raises(UserError, match="only one class"):
        ImageFolder(path=path).load_images()
    monkeypatch.setattr(limits, "MAX_VALUES", 10_000)
    with pytest.raises(UserError, match=r"size limit.*dataset\.size"):
        ImageFolder(path=path).load_images()


def photos(root, folders):
    for shade, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for number in range(6):
            Image.new("L", (4, 4), 20 * shade + number).save(root / folder / f"{number}.png")
    return ImageFolder(path=root)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("data/TrainImages", "data/Testing"),
        ("train2017", "val2017"),
    ],
)
def test_split_folders_go_by_many_names(tmp_path, train, test):
    folders = [f"{split}/{name}" for split in (train, test) for name in ("cat", "dog")]
    images = photos(tmp_path, folders).load_images()
    assert images.class_names == ("cat", "dog")
    assert (images.is_train == (images.images.max(axis=(1, 2, 3)) < 40)).all()


def test_images_without_a_class_beside_the_splits_are_left_out(tmp_path):
    folders = ["train/cat", "train/dog", "test/cat", "test/dog", "seg_pred/seg_pred"]
    images = photos(tmp_path, folders).load_images()
    assert len(images.labels) == 24
    assert "6 images in 'seg_pred'" in images.notes[0]


def test_a_train_may_be_a_class_and_unknown_splits_are_refused(tmp_path):
    vehicles = photos(tmp_path / "vehicles", ["bus", "test car", "train"])
    assert vehicles.load_images().class_names == ("bus", "test car", "train")
    with pytest.raises(UserError, match="either could be the classes"):
        photos(tmp_path / "pets", ["a/cat", "a/dog", "b/cat", "b/dog"]).load_images()
