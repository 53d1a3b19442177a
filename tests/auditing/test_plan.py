"""The plan's rules on scripted models, and the statistics that it rests on."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from tests.auditing.federations import QUICK, linear
from vfl_repro import audit_federation
from vfl_repro.auditing.fixes import Concern, Model, Trial, Trials
from vfl_repro.auditing.plan import Plan, Search
from vfl_repro.auditing.skill import Skill
from vfl_repro.evasion.study import EVASION
from vfl_repro.inference.study import LABELS
from vfl_repro.records.declaration import Fix

HARDEN, NOISE, MUTE = (Fix(name, "", name) for name in ("harden", "noise", "mute"))
CLASSES = np.repeat([0, 1], 100)


def skill(auc, recall):
    right = np.concatenate([np.ones(100, bool), np.arange(100) < round(100 * recall)])
    return Skill(CLASSES, right, auc, np.zeros(200), positive=1)


class Scripted:
    """A bank and its partners. Each change takes its `costs` off an AUC and a recall of 0.9."""

    parties_do_harm = has_trusted = True

    def __init__(self, costs, *, partners=("shop",), clash=(), robust_recall=0.5, on_test=None):
        self.untrusted = list(partners)
        self.costs = costs
        self.on_test = costs | (on_test or {})
        self.clash = set(clash)
        self.robust_recall = robust_recall

    def changes(self, fixes):
        return [name for fix in fixes for name in fix.settings.get("parties", [fix.name])]

    def model(self, fixes):
        def scored(costs):
            lost = [costs.get(name, (0, 0)) for name in self.changes(fixes)]
            return skill(*(0.9 - np.sum([(0, 0), *lost], axis=0)))

        return Model(scored(self.costs), scored(self.on_test))

    def unchanged(self, fixes):
        return self.model([])

    def alone(self):
        return self.model(Plan(self.untrusted).fixes)

    def failure(self, fixes):
        return "They clash." if self.clash and self.clash <= set(self.changes(fixes)) else None

    def concerns(self, dropped):
        leak = Concern("labels", LABELS, [NOISE, MUTE], SimpleNamespace())
        return [] if dropped == self.untrusted else [Concern("any 1", EVASION, [HARDEN]), leak]

    def try_all(self, base, concerns):
        pass

    def against(self, concern, fixes):
        helps = any(fix in concern.fixes for fix in fixes)
        accuracy = self.model(fixes).validation.balanced_accuracy
        recall = self.robust_recall * helps if concern.is_evasion else None
        return Trial(0.8 * helps, accuracy, recall, self.failure(fixes))


def planned(trials):
    plan = Search(trials, budget=0.05).plan(worth_known=True)
    return set(trials.changes(plan.fixes))


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        (Scripted({"shop": (0.1, 0.1), "mute": (0, 0.02)}), {"harden", "noise"}),
        (Scripted({"shop": (0.1, 0.1)}, clash=["harden", "noise"]), {"harden", "mute"}),
        (Scripted({"shop": (0.001, 0)}), {"shop"}),
        (Scripted({"shop": (0.1, 0.1)}, partners=["post", "shop"]), {"post", "harden", "noise"}),
        (Scripted({"shop": (0.03, 0), "harden": (0.03, 0)}), {"shop"}),
        (Scripted({"shop": (0.2, 0), "harden": (0.06, 0)}), {"noise"}),
        (Scripted({"shop": (0.1, 0), "harden": (0, 0.3)}), {"noise"}),
        (Scripted({"shop": (0.1, 0)}, robust_recall=0.0), {"noise"}),
        (Scripted({"shop": (0.001, 0.5), "harden": (0, 0.5)}), {"noise"}),
    ],
    ids=[
        "the best of each",
        "the next best where two clash",
        "a worthless partner goes",
        "only the worthless partner goes",
        "dropping beats a fix that costs as much",
        "over the budget",
        "the rare class is given up",
        "the rare class is not protected",
        "dropping gives up the rare class",
    ],
)
def test_the_plan(trials, expected):
    assert planned(trials) == expected


COSTS = st.tuples(st.floats(0, 0.12), st.sampled_from([0, 0.05, 0.15]))


@given(st.fixed_dictionaries(dict.fromkeys(["shop", "post", "harden", "noise", "mute"], COSTS)))
def test_no_plan_is_worse_than_dropping_or_gives_up_the_rare_class(costs):
    trials = Scripted(costs, partners=["post", "shop"])
    plan = Search(trials, budget=0.05).plan(worth_known=True)
    after = trials.model(plan.fixes).validation
    assert after.recall >= 0.8 * 0.9
    assert after.auc >= 0.9 - 0.05 - 1e-9
    assert after.auc >= trials.alone().validation.auc


@pytest.mark.parametrize(("on_test", "word"), [((0, 0.4), "recall"), ((0.04, 0), "dropping")])
def test_the_test_rows_can_refuse_a_plan(on_test, word):
    trials = Scripted({"shop": (0.1, 0)}, on_test={"harden": on_test, "shop": (0.03, 0)})
    search = Search(trials, budget=0.05)
    plan = search.plan(worth_known=True)
    assert HARDEN in plan.fixes
    assert word in search.veto(plan)


@given(st.integers(0, 2**16), st.integers(2, 4))
def test_the_auc_is_scikit_learn_s_with_ties(seed, classes):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.arange(40) % classes)
    scores = generator.integers(5, size=(40, classes))
    each = [roc_auc_score(labels == label, scores[:, label]) for label in range(classes)]
    assert Skill.of(scores, labels, labels >= 0, None).auc == pytest.approx(np.mean(each))
    assert Skill.of(scores, labels, labels >= 0, 1).auc == pytest.approx(each[1])


def test_the_intervals_of_a_loss_hold_their_level():
    generator = np.random.default_rng(0)

    def losses(rows):
        labels = (generator.random(rows) < 0.25).astype(int)
        own = labels + generator.normal(size=rows)
        both = own + labels + generator.normal(size=rows)
        skills = [
            Skill.of(np.stack([-score, score], 1), labels, (score > 1) == labels, 1)
            for score in (both, own)
        ]
        return skills[0].auc_lost_by(skills[1]), skills[0].recall_lost_by(skills[1])

    truth = np.array(losses(200_000))[:, 0]
    found = np.array([losses(300) for _ in range(300)])
    covered = ((found[..., 1] <= truth) & (truth <= found[..., 2])).mean(0)
    assert covered == pytest.approx([0.95, 0.95], abs=0.035)


def test_a_plan_that_weakens_the_decisions_is_refused(monkeypatch):
    """The shop counts for nothing in the given weights, but does in any fresh training."""
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    afresh = Plan(chosen={"labels": LABELS.fixes[1]})
    monkeypatch.setattr(Search, "plan", lambda *_, **__: afresh)
    monkeypatch.setattr(Search, "veto", lambda *_: None)
    monkeypatch.setattr(Trials, "anything_is_broken", True)
    bottoms, top, features, labels = linear([1.0, 0.0], rows=60)
    record = audit_federation(
        *(bottoms, top, features, labels),
        training_features=features,
        training_labels=labels,
        threat={"trusted": ["bank"], "queries": 8, "clip": True},
        **QUICK | {"fixes": True},
    )
    assert record.metrics["robust_accuracy"] == 1
    assert record.metrics["plan_command"] is None
    assert "flips more decisions" in record.details["plan"]["reason"]
