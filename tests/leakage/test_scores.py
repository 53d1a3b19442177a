import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro import UserError
from vfl_repro.leakage.inversion import Diverged, Recovery
from vfl_repro.leakage.scores import paper_psnr, psnr, score_images, side_by_side, summarise

LABELS = torch.arange(5)


def test_psnr_in_both_forms():
    true = torch.full((1, 3, 4, 4), 0.5)
    assert psnr(true + 0.1, true).item() == pytest.approx(20, abs=1e-4)
    assert paper_psnr(true + 0.05, true).item() == pytest.approx(20, abs=1e-4)
    assert psnr(true, true).item() == paper_psnr(0 * true, 0 * true).item() == 100


@given(order=st.permutations(range(5)))
def test_unordered_recoveries_are_paired_with_their_labels(photos, order):
    images = photos(5)
    recovery = Recovery(images[order] / 255, ordered=False, labels=LABELS[order])
    metrics = summarise(score_images(recovery, images, LABELS)[0])
    assert metrics["psnr_min"] == 100
    assert metrics["exact_share"] == metrics["label_accuracy"] == 1
    assert metrics["ssim"] == pytest.approx(1)


def test_an_ordered_recovery_gets_no_help_from_pairing(photos):
    images = photos(5)
    scores, _ = score_images(Recovery(images.roll(1, 0) / 255, ordered=True), images, LABELS)
    assert scores["psnr"].max() < 25


def test_one_level_in_one_pixel_is_not_exact(photos):
    images = photos(5)
    recovered = images.clone()
    recovered[0, 0, 0, 0] ^= 1
    scores, _ = score_images(Recovery(recovered / 255, ordered=True), images, LABELS)
    assert scores["exact"].tolist() == [False, True, True, True, True]


def test_nan_is_divergence_and_never_a_score(photos):
    with pytest.raises(Diverged):
        score_images(Recovery(photos(5) * torch.nan, ordered=True), photos(5), LABELS)


def test_picture_has_originals_above_recoveries():
    white = torch.full((2, 1, 8, 8), 200, dtype=torch.uint8)
    picture = side_by_side(white, 0 * white)
    assert picture.shape == (132, 132, 3)
    assert (picture[30, 100, 0], picture[100, 30, 0]) == (200, 0)


@pytest.mark.parametrize(
    "form", [lambda x: x / 255, lambda x: (x / 255).half(), torch.Tensor.float, torch.Tensor.long]
)
def test_images_in_another_number_type_are_the_same_images(form, workers, photos):
    images = photos(4, 8, 16)
    assert workers(images=form(images)).images.equal(images)
    scores, _ = score_images(Recovery(images / 255, True), form(images), torch.arange(4))
    assert scores["exact"].all()
    assert scores["psnr"].min() == 100


def test_normalised_images_are_refused(workers, photos):
    with pytest.raises(UserError, match="undo any normalisation"):
        workers(images=photos(4, 8, 16) / 127.5 - 1)
