import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from vfl_repro.data.shares import even_shares, scale_sparse, standardise
from vfl_repro.data.splits import split_rows
from vfl_repro.errors import UserError


@given(st.lists(st.integers(1, 60), max_size=6), st.integers(0, 99))
def test_splits_are_a_stratified_partition(sizes, seed):
    sizes = np.array([10, 10, *sizes])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    rows = split_rows(labels, seed)
    assert sorted(np.concatenate(rows)) == list(range(len(labels)))
    assert set(labels[rows.train]) == set(labels)
    for chosen, share in zip(rows, (0.6, 0.15, 0.25), strict=True):
        assert abs(len(chosen) - share * len(labels)) <= 1
        found = np.bincount(labels[chosen], minlength=len(sizes))
        assert np.abs(found - share * sizes).max() <= 1 + len(sizes) / 2


def test_the_seed_alone_decides_the_split():
    labels = np.arange(100) % 3
    assert np.array_equal(split_rows(labels, 0).test, split_rows(labels, 0).test)
    assert set(split_rows(labels, 0).test) != set(split_rows(labels, 1).test)


def test_a_published_test_set_is_kept():
    rows = split_rows(np.arange(120) % 2, 0, is_train=np.arange(120) < 100)
    assert sorted(rows.test) == list(range(100, 120))
    assert (len(rows.train), len(rows.validation)) == (90, 10)


def test_too_few_samples_are_refused():
    with pytest.raises(UserError, match="too few"):
        split_rows(np.array([0, 1, 0]), 0)


@given(st.integers(1, 40), st.integers(0, 200))
def test_even_shares_cover_every_feature_once(clients, spare):
    features = np.arange(clients + spare)
    shares = [features[run] for run in even_shares(len(features), clients)]
    assert np.array_equal(np.concatenate(shares), features)
    assert len(shares) == clients
    assert np.ptp([len(share) for share in shares]) <= 1


def test_scaling_is_fitted_on_the_training_rows_alone():
    values = np.array([[1, 0.1, np.nan], [3, 0.1, np.nan], [np.nan, 0.1, np.nan], [102, 1.1, 7]])
    train = np.arange(3)
    expected = [[-1, 0, 0], [1, 0, 0], [0, 0, 0], [100, 1, 0]]
    np.testing.assert_allclose(standardise(values, train), expected, atol=1e-6)
    assert standardise(values, train, scale=False)[:, 0].tolist() == [1, 3, 2, 102]
    matrix = sparse.csr_matrix(np.array([[2, 0], [-4, 0], [0, 0], [8, 3]], dtype=np.float32))
    assert scale_sparse(matrix, train).toarray().tolist() == [[0.5, 0], [-1, 0], [0, 0], [2, 3]]
