"""One measurement from start to record. The command and the Python call both end up here."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, require_flag, require_int
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.leakage.cafe import Cafe
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion, Recovery
from vfl_repro.leakage.memory import check_model
from vfl_repro.leakage.population import Population
from vfl_repro.leakage.privacy import privacy
from vfl_repro.leakage.results import Results, TableTrial, withhold
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.single_batch import InvertingGradients
from vfl_repro.leakage.solve.method import Solve
from vfl_repro.leakage.tableak import TabLeak
from vfl_repro.leakage.training import BATCH_SIZE, MAX_ROUNDS, accuracy, train, training_setting
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.records.notes import TRAINING, as_note
from vfl_repro.records.record import Record
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.randomness import stream_seed
from vfl_repro.support.runtime import full_precision, seeded

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@dataclass(frozen=True)
class Leakage:
    """The config keys of `study=leakage`. `rows` is its `images`, and `workers` share them
    horizontally."""

    rows: int = 128
    batch_size: int = 16
    inversion: Inversion = field(default_factory=Solve)
    defense: GradientDefense = field(default_factory=GradientDefense)
    rounds: int | None = None
    labels_given: bool = False
    learning_rate: float = 0.0
    optimizer: str = "sgd"
    trained_rounds: int = 0
    accuracy_rounds: int = 0
    batch_statistics: bool = True
    peer: bool = True
    workers: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        require_int("images", self.rows, 1)
        for name in ("trained_rounds", "accuracy_rounds"):
            require_int(name, getattr(self, name), 0, MAX_ROUNDS)
        for name in ("batch_statistics", "peer"):
            require_flag(name, getattr(self, name))
        for name, kind in (("inversion", Inversion), ("defense", GradientDefense)):
            if not isinstance(getattr(self, name), kind):
                raise UserError(
                    f"{name}={type(getattr(self, name)).__name__} does not work with "
                    f"study=leakage. Give an instance of {kind.__module__}.{kind.__name__}."
                )

    @torch.enable_grad()
    def run(
        self,
        model: TrainedModel | Federation,
        data: VerticalData,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
        on_round: Callable[[dict[str, float]], None] = lambda row: None,
    ) -> Record:
        """A TrainedModel starts from fresh weights. Of a Federation, a copy is attacked."""
        population = Population(data, int(self.rows), self.seed, self.workers)
        knowledge, side_knowledge = population.knowledge()
        with seeded(stream_seed(self.seed, "model")):
            start = model.build(data) if isinstance(model, TrainedModel) else model
        start = copied(start).to(device).eval()
        private = population.training(population.count)
        with torch.no_grad():
            classes = start(population.layout.split(private[0][[0, 0]].to(device))).shape[1]
        sizes = population.count, self.batch_size, population.shape, classes
        setting = Setting(population.layout, *sizes, self.labels_given, self.seed, knowledge)
        rounds = self._checked_rounds(start, setting, device)
        fresh = isinstance(model, TrainedModel) and not getattr(model, "kept", None)
        with full_precision():
            attacked = self._trained(start, population, setting, self.trained_rounds)
            results = Results(population, private, knowledge)
            peer = copied(attacked)
            trial = self._trial(attacked, setting, results, self.inversion, rounds)
            trial.checkpoint = checkpoint
            trial.on_round = on_round
            recovery = trial.run()
            played = [(self._pretraining(population, setting), self.trained_rounds)]
            guarantee, terms = privacy(
                trial.workers, [*played, (setting, len(trial.losses))], fresh
            )
            record = results.record(recovery, trial, self._peer(peer, setting, results))
            record.metrics |= self._accuracies(start, attacked.eval(), population, setting)
        record.metrics |= guarantee
        findings = [*withhold(record, self.defense), *recovery.findings, *terms]
        record.details |= {"findings": findings, "side_knowledge": side_knowledge}
        record.notes = [*findings, side_knowledge, *self._modes(start), *data.notes]
        record.notes += [*self.inversion.notes, *_model_notes(model, self.trained_rounds)]
        if "peer_cell_accuracy" in record.metrics:
            record.notes += [*TabLeak.notes, "As the peer, TabLeak's method is given the labels."]
        record.data_checksum = data.checksum
        record.device = str(device)
        return record

    def _checked_rounds(self, model: Federation, setting: Setting, device: torch.device) -> int:
        inversion = self.inversion
        couples = self.batch_statistics and _norms(model)
        if couples and setting.batch_size < 2:
            raise UserError("Batch norm needs batch_size=2 or more, or batch_statistics=false.")
        is_table = setting.knowledge is not None and setting.knowledge.is_table
        if isinstance(inversion, Cafe | InvertingGradients) and is_table:
            raise UserError(
                "This inversion takes neighbouring values for pixels, and the data is a table. "
                "Use inversion=solve, tableak or dlg."
            )
        if isinstance(inversion, Cafe) and inversion.gamma:
            raise UserError(
                "inversion=cafe recovers the features H only for model=cafe and its like. Use "
                "inversion=solve, or inversion.gamma=0."
            )
        rounds = inversion.default_rounds(setting.public()) if self.rounds is None else self.rounds
        rounds = require_int("rounds", rounds, 1, MAX_ROUNDS)
        check_model(model, inversion, setting, rounds, device)
        return rounds

    def _pretraining(self, population: Population, setting: Setting) -> Setting:
        return training_setting(setting, self._training_rows(population, self.trained_rounds))

    def _training_rows(self, population: Population, rounds: int) -> int:
        return min(len(population.order), max(population.count, rounds * BATCH_SIZE))

    def _trained(
        self, start: Federation, population: Population, setting: Setting, rounds: int
    ) -> Federation:
        model = copied(start)
        if rounds:
            for norm in _norms(model):
                norm.train(self.batch_statistics)
            rows = population.training(self._training_rows(population, rounds))
            train(model, setting, *rows, rounds, self.defense)
        return model.eval()

    def _trial(
        self, model: Federation, setting: Setting, results: Results, inversion: Any, rounds: int
    ) -> Trial:
        for norm in _norms(model):
            # Running statistics would tell the server each batch's means. They stay at home.
            norm.train(self.batch_statistics).track_running_stats = False
        moving = self.defense, self.learning_rate, self.optimizer
        workers = Workers(model, setting, results.private[0], results.private[1], *moving)
        if results.scorer is None:
            return Trial(workers, inversion, rounds)
        return TableTrial(results.scorer, workers, inversion, rounds)

    def _peer(self, model: Federation, setting: Setting, results: Results) -> Recovery | None:
        """TabLeak's method on the same batches, with the labels that its paper gives it."""
        if not self.peer or results.scorer is None or isinstance(self.inversion, TabLeak):
            return None
        told = replace(setting, labels_given=True)
        return self._trial(model, told, results, TabLeak(), setting.epoch_rounds).run()

    def _accuracies(
        self, start: Federation, attacked: Federation, population: Population, setting: Setting
    ) -> dict[str, float]:
        if (test := population.test()) is None:
            return {}
        models = {"test_accuracy": attacked}
        if self.accuracy_rounds:
            rounds = self.accuracy_rounds
            models["defended_accuracy"] = self._trained(start, population, setting, rounds)
        return {name: accuracy(one, setting.layout, *test) for name, one in models.items()}

    def _modes(self, model: Federation) -> list[str]:
        notes = []
        if _norms(model) and not self.batch_statistics:
            notes.append("Batch norm uses its stored statistics, and not each batch's.")
        if any(isinstance(one, DROPOUTS) and one.p for one in model.modules()):
            notes.append("Dropout is off, which helps the attacker.")
        return notes


def copied(model: Federation) -> Federation:
    # deepcopy refuses tensors computed from parameters, such as the old weight_norm leaves behind.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = [one for one in attributes if isinstance(one, torch.Tensor) and one.grad_fn]
    return copy.deepcopy(model, {id(one): one.detach().clone() for one in computed})


def _norms(model: Federation) -> list[Any]:
    return [one for one in model.modules() if isinstance(one, NORMS)]


def _model_notes(model: TrainedModel | Federation, trained_rounds: int) -> list[str]:
    if not isinstance(model, TrainedModel):
        return ["Your own model, with the weights that you gave."]
    notes = [note for note in model.notes() if as_note(note).kind != TRAINING]
    return (
        notes if trained_rounds else [*notes, "The model has fresh weights, as in a first epoch."]
    )
