"""What the gradients of the parties' weights give away of their training rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator

from vfl_repro.analysis.statistics import exact_share
from vfl_repro.auditing.full.leaks.cut_layer import Leak, Listening, Training, balanced_accuracy
from vfl_repro.auditing.full.steps import Steps
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import in_order, take
from vfl_repro.federation.defense import Gradients
from vfl_repro.federation.exchange import Exchange
from vfl_repro.inference.defenses.base import InferenceDefense
from vfl_repro.inference.labels.leak import NOTABLE
from vfl_repro.inference.trial import defenders_seed
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.rows.study import Leakage
from vfl_repro.support.identity.fingerprint import identify

ROWS, BATCH_SIZE = 128, 16


class OnWeights(InferenceDefense):
    """A defence of `study=leakage`, in a training that the audit's other checks can examine."""

    def __init__(self, method: GradientDefense) -> None:
        self.method = method

    def protect(self, gradients: Gradients, generator: Generator) -> Gradients:
        return self.method.protect(gradients, generator)


class Watching:
    """The attack of `study=leakage`. One run of it scores every party."""

    def __init__(
        self,
        training: Training,
        steps: Steps,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.data, self.defense = training
        self.rows, self.seed, self.device = min(ROWS, len(self.data.train)), seed, device
        key = steps.key(identify(training, "gradients", seed, device.type))
        self._found = steps.kept(key, self._watch)

    def _watch(self) -> dict[str, Any]:
        defended = isinstance(self.defense, OnWeights)
        method = self.defense.method if isinstance(self.defense, OnWeights) else GradientDefense()
        study = Leakage(
            self.rows, min(BATCH_SIZE, self.rows), defense=method, peer=False, seed=self.seed
        )
        record = study.run(self.model, self.data, self.device)
        exchange = Exchange(self.defense, seed=defenders_seed(self.seed)) if defended else None
        trained, test = self.model.federation(self.data, self.device, exchange), self.data.test
        batches = (take(test.features, rows, self.device) for rows in in_order(len(test)))
        right = torch.cat([trained(one).argmax(1) for one in batches]).cpu().numpy() == test.labels
        notes = list(record.details["findings"])
        if not defended and type(self.defense) is not InferenceDefense:
            notes.append("It is measured without the defence, which is meant for other messages.")
        return {
            "parties": record.tables["parties"].to_dict("records"),
            "exact_share": record.metrics.get("exact_share"),
            "anchored": record.metrics.get("anchored_cell_accuracy"),
            "accuracy": right.mean(),
            "balanced_accuracy": balanced_accuracy(right, test.labels),
            "notes": notes,
        }

    def leak(self, party: int) -> Leak:
        found, own = self._found, self._found["parties"][party]
        if own["cell_accuracy"] is None:
            raise UserError(" ".join(["The attack did not apply.", *found["notes"]]))
        # The cells of a row fall together, so each row counts as one trial.
        estimate = exact_share(own["cell_accuracy"] * self.rows, self.rows)
        # Batch norm hides each column's offset, which a server may know from elsewhere.
        anchored = found["anchored"] or 0
        return Leak(
            *(own["party"], "cell_accuracy", *estimate, own["baseline_cell_accuracy"], self.rows),
            doubt=anchored if anchored > estimate.value + NOTABLE else None,
            metrics=own | {"exact_share": found["exact_share"]},
            **{name: found[name] for name in ("accuracy", "balanced_accuracy", "notes")},
        )


def observer(
    check: str, training: Training, parties: Sequence[int], *setting: Any
) -> Watching | Listening:
    """What measures this check's leak for each of the parties."""
    if check == "gradients":
        return Watching(training, *setting)
    return Listening(check, training, parties, *setting)
