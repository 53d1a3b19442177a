"""Where a leakage run gets its private samples and its model: from tiles, or from shares."""

from abc import ABC, abstractmethod

import torch
from torch import nn

from vfl_repro.errors import UserError
from vfl_repro.federation.guarantees import starts_fresh
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.copies import safe_copy
from vfl_repro.federation.subject import ImageSubject, Subject
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.leakage.cafe import Cafe
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.layouts import Horizontal, Layout
from vfl_repro.leakage.memory import check_model, check_run
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.population import Population
from vfl_repro.leakage.results import ImageResults, Results, StripResults, TableResults
from vfl_repro.leakage.sample import Labelled, draw_sample
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.single_batch import InvertingGradients
from vfl_repro.leakage.study import LeakageStudy
from vfl_repro.leakage.training import BATCH_SIZE, batch_norms
from vfl_repro.records.notes import TRAINING, as_note
from vfl_repro.support.randomness import stream_seed
from vfl_repro.support.runtime import seeded


class LeakageSource(ABC):
    """All that differs between a run on tiles and a run on shares.

    Attributes:
        setting: The federation, as the server knows it.
        private: The samples to recover, with their labels.
        test: Those on which accuracy is measured, if the data has any.
        results: Scores a recovery of `private`.
        batch_statistics: Whether batch norm is in training mode.
        largest_group: The most samples that belong together.
        side_knowledge: The sentence that says what the server knows of the population, if anything.
        notes: On the data and the model.
    """

    setting: Setting
    private: Labelled
    test: Labelled | None
    results: Results
    batch_statistics: bool
    largest_group: int
    side_knowledge: str | None
    notes: list[str]

    @abstractmethod
    def model(self) -> Federation:
        """A new copy of the federation as it is before any training of this run."""

    @abstractmethod
    def starts_fresh(self) -> bool:
        """Whether that federation cannot have learnt anything from the samples."""

    @abstractmethod
    def training(self, rounds: int) -> Labelled:
        """The samples for a training of so many rounds. The private ones come first."""

    @abstractmethod
    def check(self, inversion: Inversion, rounds: int) -> None:
        """Refuse an inversion that does not fit the data, the model or the memory."""


class TileSource(LeakageSource):
    """Whole images, which the layout cuts into the tiles that the model is built for."""

    batch_statistics = False
    side_knowledge = None

    def __init__(self, study: LeakageStudy, subject: ImageSubject, layout: Layout) -> None:
        data = subject.images
        self._subject = subject
        self._sample = draw_sample(data, study.images, study.seed)
        if study.accuracy_rounds and self._sample.test is None:
            raise UserError(
                f"accuracy_rounds needs test images, and {data.name} has none. "
                "Split the folder into train/ and test/, or use accuracy_rounds=0."
            )
        if len(data.class_names) < 2:
            raise UserError(
                "With one class every gradient is zero. Use images of two or more classes."
            )
        self.setting = Setting(
            layout,
            images=study.images,
            batch_size=study.batch_size,
            shape=data.images.shape[1:],
            classes=len(data.class_names),
            labels_given=study.labels_given,
            seed=study.seed,
        )
        self.private = self._sample.private
        self.test = self._sample.test
        self.largest_group = data.largest_group
        self.results = ImageResults(self.private, self._sample.indices)
        self.notes = [*data.notes, *getattr(subject.architecture, "notes", ())]

    def model(self) -> Federation:
        return build_federation(self._subject.architecture, self.setting).to(self._subject.device)

    def starts_fresh(self) -> bool:
        architecture = self._subject.architecture
        setting = self.setting

        def build() -> nn.Module:
            parts = setting.layout.parts
            bottoms, top = architecture.networks(setting.part_shape, parts, setting.classes)
            return nn.ModuleList([*bottoms, top])

        return starts_fresh(architecture, build)

    def training(self, rounds: int) -> Labelled:
        return self._sample.train

    def check(self, inversion: Inversion, rounds: int) -> None:
        subject = self._subject
        check_run(subject.architecture, inversion, self.setting, rounds, device=subject.device)


class ShareSource(LeakageSource):
    """A table's columns or an image's strips, as the dataset shares them out among its clients.

    An architecture starts from fresh weights. Of a model that comes with weights, a copy is used.
    """

    def __init__(self, study: LeakageStudy, subject: Subject, layout: Layout) -> None:
        if isinstance(layout, Horizontal) and len(subject.clients) > 1:
            raise UserError(
                f"federation=horizontal needs one model of whole samples, and the data has "
                f"{len(subject.clients)} clients. Add dataset.clients=1."
            )
        population = Population(subject.data, study.images, study.seed, layout.groups)
        knowledge, self.side_knowledge = population.knowledge()
        self._population = population
        self._device = subject.device
        self.private = population.training(study.images)
        self.test = population.test()
        self.batch_statistics = study.batch_statistics
        self.largest_group = subject.data.largest_group

        start = subject.starting_point()
        self._architecture = start if isinstance(start, TrainedModel) else None
        if isinstance(start, TrainedModel):
            with seeded(stream_seed(study.seed, "model")):
                self._start = start.build(subject.data)
        else:
            self._start = start
        self.notes = [*subject.data.notes, *_model_notes(start, study.trained_rounds)]

        self.setting = Setting(
            population.layout,
            images=study.images,
            batch_size=study.batch_size,
            shape=population.shape,
            classes=self._count_classes(),
            labels_given=study.labels_given,
            seed=study.seed,
            knowledge=knowledge,
        )
        results = TableResults if population.is_table else StripResults
        self.results = results(population, self.private, knowledge)

    def model(self) -> Federation:
        return safe_copy(self._start).to(self._device).eval()

    def starts_fresh(self) -> bool:
        architecture = self._architecture
        if architecture is None:
            return False
        return starts_fresh(architecture, lambda: architecture.build(self._population.data))

    def training(self, rounds: int) -> Labelled:
        """No more rows than the rounds can use, since these are held in float64."""
        return self._population.training(max(self.setting.images, rounds * BATCH_SIZE))

    def check(self, inversion: Inversion, rounds: int) -> None:
        if self.batch_statistics and batch_norms(self._start) and self.setting.batch_size < 2:
            raise UserError("Batch norm needs batch_size=2 or more, or batch_statistics=false.")
        if isinstance(inversion, Cafe | InvertingGradients) and self._population.is_table:
            raise UserError(
                "This inversion takes neighbouring values for pixels, and the data is a table. "
                "Use inversion=solve, tableak or dlg."
            )
        if isinstance(inversion, Cafe) and inversion.gamma:
            raise UserError(
                "inversion=cafe recovers the features H only for model=cafe and its like. Use "
                "inversion=solve, or inversion.gamma=0."
            )
        check_model(self.model(), inversion, self.setting, rounds, device=self._device)

    @torch.no_grad()
    def _count_classes(self) -> int:
        """The model may have outputs for classes that the data lacks."""
        samples, _ = self.private
        two_samples = samples[[0, 0]].to(self._device)
        return self.model()(self._population.layout.split(two_samples)).shape[1]


def _model_notes(start: TrainedModel | Federation, trained_rounds: int) -> list[str]:
    if not isinstance(start, TrainedModel):
        return ["Your own model, with the weights that you gave."]
    # The model's own training, which these notes describe, does not take place here.
    notes = [note for note in start.notes() if as_note(note).kind != TRAINING]
    if not trained_rounds:
        notes.append("The model has fresh weights, as in a first epoch.")
    return notes
