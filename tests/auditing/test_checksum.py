"""The hash and the date that tie a page to one model and one day."""

from datetime import UTC, datetime

import torch
from sklearn.ensemble import GradientBoostingClassifier

from tests.auditing.federations import linear
from vfl_repro import audit_federation, read_record

NO_WORK = {"checks": ["evasion"], "minutes": 1e-9}


def checksum(*model, **settings):
    return audit_federation(*model, **NO_WORK, **settings).details["model_checksum"]


def test_the_hash_follows_the_weights_alone():
    same = checksum(*linear([1.0, 0.5], rows=20))
    assert same == checksum(*linear([1.0, 0.5], rows=30, seed=1), seed=2)
    assert same != checksum(*linear([1.0, 0.5001], rows=20))


def test_trees_have_a_hash_and_a_function_has_none():
    bottoms, _, features, labels = linear([1.0, 0.5], rows=30)
    joined = torch.cat(list(features.values()), dim=1)
    few, more = (GradientBoostingClassifier(n_estimators=n).fit(joined, labels) for n in (1, 2))
    assert checksum(None, few, features, labels) != checksum(None, more, features, labels)
    assert checksum(bottoms, lambda rows: rows[:, :2], features, labels, outputs="logits") is None


def test_a_record_keeps_its_date(tmp_path):
    started = datetime.now(UTC).replace(microsecond=0)
    audit_federation(*linear([1.0, 0.5], rows=20), **NO_WORK, output_dir=tmp_path)
    assert started <= datetime.fromisoformat(read_record(tmp_path).date) <= datetime.now(UTC)
