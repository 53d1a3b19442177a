"""What follows the findings: each partner's worth, one plan, and that plan's own audit."""

from dataclasses import replace

import numpy as np

from vfl_repro.analysis.statistics import Estimate
from vfl_repro.auditing.examiner import reason_for
from vfl_repro.auditing.fixes import AFRESH, Trials, defense_of, dropping, spelt
from vfl_repro.auditing.plan import WHOLE, Plan, Search
from vfl_repro.auditing.run import Audit
from vfl_repro.auditing.steps import OUT_OF_TIME
from vfl_repro.auditing.survey import STANDING
from vfl_repro.errors import UserError
from vfl_repro.support import cache
from vfl_repro.support.progress import OutOfTimeError

NOTHING_HELPS = "None of the changes that were tried helped enough for its cost."
WEAKER = (
    "The best combination on the validation rows ({}) is not recommended: in its own audit, the "
    "main threat flips more decisions than it does now."
)
NOTABLY_WEAKER = 0.1  # in robust recall, or without a positive class in robust accuracy


class Advice:
    """Does that work for an audit whose findings are in.

    Attributes:
        worth: The test AUC that is lost without each untrusted party.
        worth_gap: Why some or all of these are missing.
        plan: The changes to make, or None.
        no_plan: Why there is none.
        second: The audit of the plan's model.
    """

    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self.trials = Trials(audit)
        self.search = Search(self.trials, audit.study.auc_budget)
        self.worth: dict[str, Estimate] = {}
        self.worth_gap: str | None = OUT_OF_TIME
        self.plan: Plan | None = None
        self.no_plan: str | None = OUT_OF_TIME
        self.second: Audit | None = None

    def run(self) -> None:
        audit = self.audit
        if audit.out_of_time:
            return
        try:
            with cache.within(audit.steps.subfolder):
                self.worth_gap = self._measure_worth()
                self.no_plan = self._find_plan()
        except OutOfTimeError:
            audit.out_of_time = True
        except (UserError, RuntimeError) as error:
            self.no_plan = f"No change could be measured. {reason_for(error)}"

    def _measure_worth(self) -> str | None:
        if not self.audit.study.worth:
            return "The setting worth is false."
        trials = self.trials
        # A user's weights are no match for our training, so both sides are trained here.
        whole = [AFRESH] if self.audit.subject.has_weights else []
        if failure := trials.untrusted and trials.failure(whole):
            return failure
        self.audit.steps.announce("Training without each partner, to see what it is worth")
        trials.train_all(dropping([name]) for name in trials.untrusted)
        gap = None
        for name in trials.untrusted:
            if failure := trials.failure(dropping([name])):
                gap = failure
            else:
                without = trials.model(dropping([name])).test
                self.worth[name] = trials.model(whole).test.auc_lost_by(without)
        return gap

    def _find_plan(self) -> str | None:
        audit = self.audit
        trials = self.trials
        if audit.study.defense is not None:
            return "No change was tried, since this audit has a defence already."
        if not audit.study.fixes:
            return "No change was tried. The setting fixes is false."
        if not trials.anything_is_broken:
            return "No finding is broken, so no change was tried."
        if failure := trials.failure([]):
            return f"No change could be measured. {failure}"
        audit.steps.announce("Searching for a plan")
        plan = self.search.plan(worth_known=bool(self.worth))
        if not plan.fixes:
            return self._why_nothing_helps()
        veto = self.search.veto(plan)
        if veto and list(plan.dropped) != trials.untrusted and self.search.can_go_alone():
            plan = self.search.without(trials.untrusted)
            veto = self.search.veto(plan)
        if veto:
            return f"The best combination on the validation rows is not recommended. {veto}"
        return self._audit_again(plan)

    def _why_nothing_helps(self) -> str:
        tried = self.search.tried
        if not tried:
            return "No change was tried, since none is known against these findings."
        if all(np.isnan(one.cost) for one in tried if one.against != WHOLE):
            flaws = dict.fromkeys(one.flaw for one in tried if one.flaw)
            return f"No change could be recommended. {' '.join(flaws)}"
        return NOTHING_HELPS

    def _audit_again(self, plan: Plan) -> str | None:
        audit = self.audit
        audit.steps.announce(f"Auditing the plan: {spelt(plan.fixes)}")
        defense = defense_of(plan.fixes)
        # Other sizes of a nudge, and examples, only illustrate the findings.
        study = replace(audit.study, defense=defense, require=None, betas=(), examples=0)
        subject = self.trials.subject_for(plan.fixes, audit.subject)
        second = Audit(study, subject, audit.context)
        second.run()
        if second.out_of_time:
            raise OutOfTimeError
        if _is_weaker(second, than=audit):
            return WEAKER.format(spelt(plan.fixes))
        self.plan = plan
        self.second = second
        return None


def _is_weaker(second: Audit, than: Audit) -> bool:
    """A plan against a leak trains afresh, and may so lose what made the model robust."""
    if not (second.checks_evasion and than.checks_evasion):
        return False
    before = than.surveys[than.scope.threat]
    after = second.surveys[second.scope.threat]
    if before.status == "not tested" or after.status != "broken":
        return False
    if before.status != "broken":
        return True
    was = before.accuracy(*STANDING, label=than.subject.positive)
    now = after.accuracy(*STANDING, label=than.subject.positive)
    return now.high < was.low and was.value - now.value > NOTABLY_WEAKER
