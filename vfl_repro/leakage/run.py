"""One run of study=leakage: train if asked, let the server watch, invert, and score.

The command, `audit_leakage` and the audit's check of the gradients all end up here.
"""

from dataclasses import replace

import torch
from torch import nn

from vfl_repro.federation.guarantees import Privacy, claims_guarantee
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.copies import safe_copy
from vfl_repro.federation.subject import ImageSubject, Subject
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion, Recovery
from vfl_repro.leakage.layouts import Layout, Vertical
from vfl_repro.leakage.privacy import privacy
from vfl_repro.leakage.results import TableResults, withhold_failure
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.sources import LeakageSource, ShareSource, TileSource
from vfl_repro.leakage.study import MAX_ROUNDS, LeakageStudy
from vfl_repro.leakage.tableak import TabLeak
from vfl_repro.leakage.training import accuracy, batch_norms, train, training_setting
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.records.declaration import Context
from vfl_repro.records.record import Record
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.runtime import full_precision
from vfl_repro.support.settings import whole_number

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class LeakageRun:
    """Making one refuses what cannot work, and `record` does the work."""

    def __init__(
        self, study: LeakageStudy, subject: Subject | ImageSubject, context: Context
    ) -> None:
        self.study = study
        self.context = context
        layout = context.part("federation", study.federation or Vertical(), Layout)
        self.inversion = context.part("inversion", study.inversion, Inversion)
        self.defense = context.part("defense", study.defense or GradientDefense(), GradientDefense)
        self.source: LeakageSource
        if isinstance(subject, ImageSubject):
            self.source = TileSource(study, subject, layout)
        else:
            self.source = ShareSource(study, subject, layout)
        rounds = study.rounds or self.inversion.default_rounds(self.source.setting.public())
        self.rounds = whole_number("rounds", rounds, low=1, high=MAX_ROUNDS)
        self.source.check(self.inversion, self.rounds)

    @torch.enable_grad()
    def record(self) -> Record:
        with full_precision():
            model = self._trained(self.study.trained_rounds)
            # The rounds may move the weights, and the peer must start from the same ones.
            peers_model = safe_copy(model) if self._has_peer else None
            trial = self._trial(model)
            recovery = trial.run()
            guarantee, terms = self._privacy(trial)
            peer = None if peers_model is None else self._peer(peers_model)
            record = self.source.results.record(trial, recovery, peer)
            record.metrics |= self._accuracies(model.eval())
        record.metrics |= guarantee
        record.notes = list(recovery.findings)
        withhold_failure(record, self.inversion)
        record.details["findings"] = list(record.notes)
        record.notes += terms
        if self.source.side_knowledge:
            record.details["side_knowledge"] = self.source.side_knowledge
            record.notes.append(self.source.side_knowledge)
        record.notes += [*self._mode_notes(model), *self.source.notes, *self.inversion.notes]
        if self._has_peer:
            record.notes += [*TabLeak.notes, "As the peer, TabLeak's method is given the labels."]
        return record

    def _trained(self, rounds: int) -> Federation:
        """The source's model after so many rounds of training under the defence."""
        model = self.source.model()
        if rounds:
            for norm in batch_norms(model):
                norm.train(self.source.batch_statistics)
            samples = self.source.training(rounds)
            train(model, self.source.setting, samples, rounds=rounds, defense=self.defense)
        return model.eval()

    def _workers(self, model: Federation, setting: Setting) -> Workers:
        for norm in batch_norms(model):
            norm.train(self.source.batch_statistics)
            # Running statistics would tell the server each batch's means. They stay at home.
            norm.track_running_stats = False
        samples, labels = self.source.private
        return Workers(
            model,
            setting,
            samples,
            labels,
            defense=self.defense,
            learning_rate=self.study.learning_rate,
            optimizer=self.study.optimizer,
        )

    def _trial(self, model: Federation) -> Trial:
        workers = self._workers(model, self.source.setting)
        trial = self.source.results.trial(workers, self.inversion, self.rounds)
        trial.on_round = self.context.tracker.log
        if self.context.checkpoint_path:
            trial.checkpoint = Checkpoint(self.context.checkpoint_path)
        return trial

    @property
    def _has_peer(self) -> bool:
        is_table = isinstance(self.source.results, TableResults)
        return self.study.peer and is_table and not isinstance(self.inversion, TabLeak)

    def _peer(self, model: Federation) -> Recovery:
        """TabLeak's method on the same batches, with the labels that its paper gives it."""
        setting = replace(self.source.setting, labels_given=True)
        workers = self._workers(model, setting)
        return self.source.results.trial(workers, TabLeak(), setting.epoch_rounds).run()

    def _privacy(self, trial: Trial) -> Privacy:
        setting = self.source.setting
        played = [(setting, len(trial.losses))]
        if rounds := self.study.trained_rounds:
            _, labels = self.source.training(rounds)
            played.append((training_setting(setting, len(labels)), rounds))
        fresh_weights = claims_guarantee(self.defense) and self.source.starts_fresh()
        return privacy(trial.workers, played, fresh_weights, self.source.largest_group)

    def _accuracies(self, attacked: Federation) -> dict[str, float]:
        test = self.source.test
        if test is None:
            return {}
        layout = self.source.setting.layout
        accuracies = {"test_accuracy": accuracy(attacked, layout, test)}
        if self.study.accuracy_rounds:
            defended = self._trained(self.study.accuracy_rounds)
            accuracies["defended_accuracy"] = accuracy(defended, layout, test)
        return accuracies

    def _mode_notes(self, model: Federation) -> list[str]:
        notes = []
        if batch_norms(model) and not self.source.batch_statistics:
            notes.append("Batch norm uses its stored statistics, and not each batch's.")
        if any(isinstance(layer, DROPOUTS) and layer.p for layer in model.modules()):
            notes.append("Dropout is off, which helps the attacker.")
        return notes
