"""The search for one combination of changes. It chooses on validation rows alone.

Partners that are worth nothing go first. Each broken finding's fixes are then tried on what is
left, and the best of each are combined, as far as the model can bear them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vfl_repro.auditing.fixes import Concern, Model, Trial, Trials, dropping
from vfl_repro.auditing.skill import Skill
from vfl_repro.records.declaration import Fix

COST_WEIGHT = 2  # of a fix's cost in balanced accuracy, against its gain
LEAST_GAIN = 0.02
KEPT = 0.5  # of the partners' worth, and of the lead over guessing
RECALL_KEPT = 0.8
NEGLIGIBLE = 0.005  # in AUC
SURELY_SMALL = 0.03  # as the upper end of that loss's interval
WHOLE = "plan"  # in the place of a finding, for drops and combinations
NO_BETTER = "It predicts no better than dropping the partners."
OVER_BUDGET = "It costs {:.3f} of AUC, which is more than auc_budget."


@dataclass
class Tried:
    """`cost` is in balanced accuracy, and a `flaw` rules the candidate out."""

    against: str
    fixes: Sequence[Fix]
    gain: float = np.nan
    cost: float = np.nan
    flaw: str | None = None

    @property
    def merit(self) -> float:
        return self.gain - COST_WEIGHT * max(0.0, self.cost)


@dataclass(frozen=True)
class Plan:
    """The partners to drop, and a fix for each of some findings, by their ids."""

    dropped: Sequence[str] = ()
    chosen: dict[str, Fix] = field(default_factory=dict)

    @property
    def fixes(self) -> list[Fix]:
        fixes = dropping(self.dropped)
        for fix in self.chosen.values():
            if fix not in fixes:
                fixes.append(fix)
        return fixes

    def with_fix(self, concern: Concern, fix: Fix) -> "Plan":
        return replace(self, chosen=self.chosen | {concern.id: fix})


class Search:
    """Finds the plan, and keeps what it has `tried`."""

    def __init__(self, trials: Trials, budget: float) -> None:
        self.trials = trials
        self.budget = budget
        self.tried: list[Tried] = []

    def plan(self, worth_known: bool) -> Plan:
        """It is empty if nothing will do."""
        trials = self.trials
        dropped = self._worthless(worth_known) if trials.parties_do_harm else []
        if dropped != trials.untrusted and self.can_go_alone():
            # A partner that no fix can hold back is better dropped, if that costs so little.
            concerns = trials.concerns(dropped)
            first = [concern for concern in concerns if concern.is_evasion] or concerns
            if not any(self._ranked(dropped, first).values()):
                dropped = trials.untrusted
        return self.without(dropped)

    def without(self, dropped: Sequence[str]) -> Plan:
        """The best plan that drops just these partners."""
        concerns = self.trials.concerns(dropped)
        ranked = self._ranked(dropped, concerns)
        concerns = [concern for concern in concerns if ranked[concern.id]]
        whole = Plan(dropped, {concern.id: ranked[concern.id][0] for concern in concerns})
        if not concerns or self._is_sound(whole):
            return whole
        plan = Plan(dropped)
        for concern in concerns:
            larger = (plan.with_fix(concern, fix) for fix in ranked[concern.id])
            plan = next(filter(self._is_sound, larger), plan)
        return plan

    def can_go_alone(self) -> bool:
        trials = self.trials
        if not (trials.parties_do_harm and trials.has_trusted):
            return False
        return self._is_sound(Plan(trials.untrusted))

    def _worthless(self, worth_known: bool) -> list[str]:
        """The most partners that can go together at no cost to speak of."""
        trials = self.trials
        if self.can_go_alone() and self._costs_nothing(trials.untrusted):
            return trials.untrusted
        if not worth_known:
            return []
        spare = [name for name in trials.untrusted if self._costs_nothing([name])]
        spare.sort(key=lambda name: -trials.model(dropping([name])).validation.auc)
        # Each may be spare only because another knows the same. The last cannot go here.
        most = min(len(spare), len(trials.untrusted) - 1)
        fewest = 0
        count = most
        while fewest < most:
            if self._costs_nothing(spare[:count]):
                fewest = count
            else:
                most = count - 1
            count = (fewest + most + 1) // 2
        return [name for name in trials.untrusted if name in spare[:fewest]]

    def _costs_nothing(self, dropped: Sequence[str]) -> bool:
        plan = Plan([name for name in self.trials.untrusted if name in dropped])
        if not self._is_sound(plan):
            return False
        before = self.trials.unchanged(plan.fixes).validation
        lost = before.auc_lost_by(self.trials.model(plan.fixes).validation)
        if lost.value <= NEGLIGIBLE and lost.high <= SURELY_SMALL:
            return True
        self._entry(WHOLE, plan.fixes).flaw = f"It costs {lost.value:.3f} of AUC."
        return False

    def _ranked(self, dropped: Sequence[str], concerns: Sequence[Concern]) -> dict[str, list[Fix]]:
        """For each concern, the fixes that help, the best first."""
        base = dropping(dropped)
        self.trials.try_all(base, concerns)
        ranked = {}
        for concern in concerns:
            judged = [self._judged(base, concern, fix) for fix in concern.fixes]
            sound = [tried for tried in judged if not tried.flaw]
            sound.sort(key=lambda tried: -tried.merit)
            ranked[concern.id] = [tried.fixes[0] for tried in sound]
        return ranked

    def _judged(self, base: list[Fix], concern: Concern, fix: Fix) -> Tried:
        tried = self._entry(concern.id, [fix])
        before = self.trials.against(concern, base)
        after = self.trials.against(concern, [*base, fix])
        tried.flaw = before.failure or after.failure
        if tried.flaw:
            return tried
        tried.gain = after.safety - before.safety
        tried.cost = before.balanced_accuracy - after.balanced_accuracy
        if concern.is_evasion:
            tried.flaw = self._too_dear([*base, fix]) or _leaves_rare_class(before, after)
        if not tried.flaw and tried.merit < LEAST_GAIN:
            tried.flaw = "It gains too little for what it costs."
        return tried

    def _is_sound(self, plan: Plan) -> bool:
        """Whether its parts work together, at a cost that can be borne."""
        tried = self._entry(WHOLE, plan.fixes)
        tried.flaw = self._undone(plan) or self.trials.failure(plan.fixes)
        if not tried.flaw:
            before = self.trials.unchanged(plan.fixes).validation
            after = self.trials.model(plan.fixes).validation
            tried.cost = before.balanced_accuracy - after.balanced_accuracy
            tried.flaw = self._too_dear(plan.fixes)
        return not tried.flaw

    def _undone(self, plan: Plan) -> str | None:
        """Whether the other parts undo the fix against flipped decisions."""
        for concern in self.trials.concerns(plan.dropped):
            if concern.is_evasion and concern.id in plan.chosen:
                before = self.trials.against(concern, dropping(plan.dropped))
                after = self.trials.against(concern, plan.fixes)
                if after.failure:
                    return after.failure
                promised = self._entry(concern.id, [plan.chosen[concern.id]]).gain
                if after.safety - before.safety < KEPT * promised:
                    return "Together, they withstand the attacks far less than one does alone."
                return _leaves_rare_class(before, after)
        return None

    def _too_dear(self, fixes: Sequence[Fix]) -> str | None:
        """On the validation rows."""
        trials = self.trials
        before = trials.unchanged(fixes).validation
        after = trials.model(fixes).validation
        cost = before.auc - after.auc
        if flaw := _loses_rare_class(before, after):
            return flaw
        if after.lead < KEPT * before.lead:
            return "It gives up over half of the model's lead over guessing."
        if cost > self.budget:
            return OVER_BUDGET.format(cost)
        if alone := self._alone_beside(fixes):
            worth = (
                trials.unchanged(dropping(trials.untrusted)).validation.auc - alone.validation.auc
            )
            if cost >= worth:
                return NO_BETTER
            if cost > KEPT * worth:
                return "It gives up over half of what the partners are worth."
        return None

    def _alone_beside(self, fixes: Sequence[Fix]) -> Model | None:
        """The model of the trusted parties alone, if `fixes` keep a partner."""
        keeps_none = dropping(self.trials.untrusted)[0] in fixes
        return None if keeps_none else self.trials.alone()

    def veto(self, plan: Plan) -> str | None:
        """Why the test rows speak against a plan. They play no other part."""
        trials = self.trials
        before = trials.model([]).test
        after = trials.model(plan.fixes).test
        alone = self._alone_beside(plan.fixes)
        flaw = _loses_rare_class(before, after)
        if alone and after.auc <= alone.test.auc:
            flaw = NO_BETTER
        if before.auc_lost_by(after).low > self.budget:
            flaw = OVER_BUDGET.format(before.auc - after.auc)
        if flaw:
            flaw = f"It fails on the test rows. {flaw}"
            self._entry(WHOLE, plan.fixes).flaw = flaw
        return flaw

    def _entry(self, against: str, fixes: Sequence[Fix]) -> Tried:
        """A candidate's row, of which there is one however often it comes up."""
        for tried in self.tried:
            if (tried.against, tried.fixes) == (against, fixes):
                return tried
        self.tried.append(Tried(against, fixes))
        return self.tried[-1]


def _loses_rare_class(before: Skill, after: Skill) -> str | None:
    if before.recall is None or after.recall is None or after.recall >= RECALL_KEPT * before.recall:
        return None
    return f"It cuts the recall from {before.recall:.0%} to {after.recall:.0%}."


def _leaves_rare_class(before: Trial, after: Trial) -> str | None:
    """A model that flags nobody when in doubt looks robust on average."""
    if before.robust_recall is None or after.robust_recall is None:
        return None
    if after.robust_recall - before.robust_recall >= LEAST_GAIN:
        return None
    return f"Under attack it still catches only {after.robust_recall:.0%} of the positive class."
