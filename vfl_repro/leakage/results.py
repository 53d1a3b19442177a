"""From a recovery to a record: its scores beside a baseline's, or none where the attack failed.

Images are scored by PSNR. A table is scored by how many of its cells came back, by TabLeak's rule
(Vero et al. 2023).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.federation.check import NOTABLE
from vfl_repro.leakage.inversion import Inversion, Recovery, require_finite
from vfl_repro.leakage.population import Population
from vfl_repro.leakage.sample import Labelled
from vfl_repro.leakage.scores import SHOWN, pairing, pictures, psnr, score_images, summarise
from vfl_repro.leakage.server import Knowledge
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.records.doubts import BEATEN, NO_SIGNAL, Doubt, withhold
from vfl_repro.records.record import Record
from vfl_repro.support.randomness import torch_stream

# How far off a cell may be to count as right, and as exact, in its column's standard deviations.
TOLERANCE = 0.319
EXACT = 0.01
BASELINE_DRAWS = 3
RECOGNISABLE_DB = 20.0
# What is withheld of an attack that failed.
SCORES = (
    "cell_accuracy",
    "row_accuracy",
    "exact_share",
    "psnr",
    "psnr_min",
    "psnr_paper",
    "ssim",
)


@dataclass(frozen=True)
class Cells:
    """A guess at the private rows, paired with them: `order[n]` stands for row n.

    `values` has an array for each column. `right` and `exact` are (rows, columns).
    """

    order: np.ndarray
    values: list[np.ndarray]
    right: np.ndarray
    exact: np.ndarray


class CellScorer:
    """Guesses are always paired by optimal assignment, so that one baseline serves for all."""

    def __init__(self, population: Population, private: Tensor) -> None:
        self.population = population
        self.columns = population.columns
        self.true = self._decoded(private)

    def score(self, guess: Tensor) -> Cells:
        require_finite(guess, "Its rows cannot be scored.")
        guessed = self._decoded(guess)
        order = self._pairing(guessed)
        values = [column[order] for column in guessed]
        gaps = np.column_stack(
            [self._gaps(number, self.true[number], column) for number, column in enumerate(values)]
        )
        return Cells(order, values, right=gaps <= TOLERANCE, exact=gaps <= EXACT)

    def side_by_side(self, cells: Cells) -> pd.DataFrame:
        """Each true row above its recovery, under the columns' names."""
        count = len(cells.order)
        table = {"row": np.arange(count).repeat(2), "kind": ["true", "recovered"] * count}
        names = pd.Series([column.name for column in self.columns])
        parties = pd.Series([column.party for column in self.columns])
        clashes = names.duplicated(keep=False) | names.isin(list(table))
        headers = names.mask(clashes, parties + ": " + names)
        for header, true, recovered in zip(headers, self.true, cells.values, strict=True):
            table[header] = np.stack([true, recovered], axis=1).ravel()
        return pd.DataFrame(table)

    def _decoded(self, samples: Tensor) -> list[np.ndarray]:
        features = self.population.features(samples)
        return [column.coding.cells(features[:, column.features]) for column in self.columns]

    def _pairing(self, guessed: list[np.ndarray]) -> np.ndarray:
        count = len(guessed[0])
        # Among equally right pairings, the one with the most exact cells wins.
        bonus = np.float32(1e-3 / len(guessed))
        hits = np.zeros((count, count), np.float32)
        for number, column in enumerate(guessed):
            gaps = self._gaps(number, self.true[number][:, None], column)
            hits += (gaps <= TOLERANCE) + bonus * (gaps <= EXACT)
        hits += np.eye(count, dtype=np.float32) / 100  # a tie goes to the guess's own order
        return linear_sum_assignment(hits, maximize=True)[1]

    def _gaps(self, number: int, true: np.ndarray, guess: np.ndarray) -> np.ndarray:
        column = self.columns[number]
        if column.coding.categories:
            return (true != guess).astype(np.float32)
        # A constant column counts as right, for the baseline too.
        return np.abs(true - guess) / (column.spread or np.inf)


class TableTrial(Trial):
    """A trial whose timeline holds the share of right cells."""

    measures = ("cell_accuracy",)

    def __init__(
        self, workers: Workers, inversion: Inversion, rounds: int, scorer: CellScorer
    ) -> None:
        super().__init__(workers, inversion, rounds)
        self._scorer = scorer
        self._last_guess: Tensor | None = None
        self._last_score = 0.0

    def measure(self, recovery: Recovery) -> list[float]:
        # Pairing is slow, and the guess often stays as it was.
        if self._last_guess is None or not self._last_guess.equal(recovery.images):
            self._last_guess = recovery.images.clone()
            self._last_score = float(self._scorer.score(recovery.images).right.mean())
        return [self._last_score]


class Results(ABC):
    """Scores recoveries of the `private` samples, which are the rows `indices` of the dataset."""

    def __init__(self, private: Labelled, indices: np.ndarray) -> None:
        self.samples, self.labels = private
        self.indices = indices

    def trial(self, workers: Workers, inversion: Inversion, rounds: int) -> Trial:
        """One that follows these results' main score."""
        return Trial(workers, inversion, rounds)

    def record(self, trial: Trial, recovery: Recovery, peer: Recovery | None) -> Record:
        record = Record("leakage", {}, trial.round_table(), tables={"timeline": trial.timeline()})
        self.add_scores(record, recovery, peer)
        if recovery.ordered and recovery.metrics.get("hidden_offsets"):
            record.metrics |= self.anchored_score(self._anchored(recovery))
        record.metrics |= recovery.metrics
        record.metrics["rounds_observed"] = len(trial.losses)
        record.metrics["attack_seconds"] = trial.seconds["attack"]
        verified = recovery.metrics.get("explained") or recovery.metrics.get("confirmed_share") == 1
        record.details = {"ordered": recovery.ordered, "shown": SHOWN, "conclusive": bool(verified)}
        return record

    @abstractmethod
    def add_scores(self, record: Record, recovery: Recovery, peer: Recovery | None) -> None:
        """Put the metrics, tables and pictures of this kind of data into `record`."""

    @abstractmethod
    def anchored_score(self, anchored: Tensor) -> dict[str, float]:
        """The main score of a guess whose offsets were put right, under its metric's name."""

    def _anchored(self, recovery: Recovery) -> Tensor:
        """With each column's offset put right, as a server could that knew a few of the samples."""
        guess = recovery.images.cpu()
        offsets = (guess - self.samples.float()).median(0).values
        return guess - offsets


class ImageResults(Results):
    """Of whole images."""

    def add_scores(self, record: Record, recovery: Recovery, peer: Recovery | None) -> None:
        scores, recovered = score_images(recovery, self.samples, self.labels)
        scores.insert(1, "dataset_index", self.indices)
        record.metrics |= summarise(scores)
        record.tables["images"] = scores
        record.images = pictures(self.samples, recovered, scores)

    def anchored_score(self, anchored: Tensor) -> dict[str, float]:
        return {"anchored_psnr": float(psnr(anchored.clamp(0, 1), self.samples).mean())}


class StripResults(ImageResults):
    """Of images that the clients hold in strips: also for each client, and beside a baseline."""

    def __init__(self, population: Population, private: Labelled, knowledge: Knowledge) -> None:
        images, labels = private
        super().__init__((images.float().clamp(0, 1), labels), population.private_rows)
        self.population = population
        self.known = knowledge.marginals

    def add_scores(self, record: Record, recovery: Recovery, peer: Recovery | None) -> None:
        super().add_scores(record, recovery, peer)
        mean_image = self.known.mean(0).view(self.population.shape)
        plain_guess = Recovery(mean_image.expand_as(self.samples), ordered=True)
        plain_scores, _ = score_images(plain_guess, self.samples, self.labels)
        record.metrics["baseline_psnr"] = float(plain_scores["psnr"].mean())

        drawn = [
            self._right_pixels(Recovery(guess, ordered=False))
            for guess in _baseline_guesses(self.population, self.known)
        ]
        record.tables["parties"] = pd.DataFrame(
            {
                "party": [client.name for client in self.population.data.clients],
                "cell_accuracy": self._right_pixels(recovery),
                "baseline_cell_accuracy": np.mean(drawn, axis=0),
            }
        )

    def _right_pixels(self, guess: Recovery) -> list[float]:
        """Their share in each client's strip."""
        paired = guess.images.cpu()[pairing(guess, self.samples)]
        right = (paired - self.samples).abs() <= TOLERANCE * self.known.std(0).mean()
        return [float(strip.double().mean()) for strip in self.population.layout.cut(right)]


class TableResults(Results):
    """Of a table's rows: by column, by client and by row, beside a baseline and the peer."""

    def __init__(self, population: Population, private: Labelled, knowledge: Knowledge) -> None:
        super().__init__(private, population.private_rows)
        self.population = population
        self.known = knowledge.marginals
        self.scorer = CellScorer(population, self.samples)

    def trial(self, workers: Workers, inversion: Inversion, rounds: int) -> Trial:
        return TableTrial(workers, inversion, rounds, self.scorer)

    def add_scores(self, record: Record, recovery: Recovery, peer: Recovery | None) -> None:
        cells = self.scorer.score(recovery.images)
        columns = self._by_column(cells, peer)
        parties = columns.groupby("party", sort=False).mean(numeric_only=True).reset_index()
        rows = self._by_row(cells)
        record.tables |= {"columns": columns, "parties": parties, "rows": rows}
        record.tables["cells"] = self.scorer.side_by_side(cells)

        record.metrics |= columns.mean(numeric_only=True).to_dict()
        record.metrics["row_accuracy"] = float(cells.right.all(1).mean())
        record.metrics["exact_share"] = float(rows["exact"].mean())
        if recovery.labels is not None:
            guessed = recovery.labels.cpu().numpy()
            paired = guessed if recovery.ordered else guessed[cells.order]
            record.metrics["label_accuracy"] = float((paired == self.labels.numpy()).mean())

    def anchored_score(self, anchored: Tensor) -> dict[str, float]:
        return {"anchored_cell_accuracy": float(self.scorer.score(anchored).right.mean())}

    def _by_column(self, cells: Cells, peer: Recovery | None) -> pd.DataFrame:
        guesses = _baseline_guesses(self.population, self.known)
        drawn = [self.scorer.score(guess).right for guess in guesses]
        table = {
            "party": [column.party for column in self.scorer.columns],
            "column": [column.name for column in self.scorer.columns],
            "cell_accuracy": cells.right.mean(0),
            "baseline_cell_accuracy": np.mean(drawn, axis=(0, 1)),
        }
        if peer is not None:
            table["peer_cell_accuracy"] = self.scorer.score(peer.images).right.mean(0)
        return pd.DataFrame(table)

    def _by_row(self, cells: Cells) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "row": range(len(self.indices)),
                "dataset_index": self.indices,
                "cell_accuracy": cells.right.mean(1),
                "exact": cells.exact.all(1),
            }
        )


def _baseline_guesses(population: Population, known: Tensor) -> list[Tensor]:
    """Several guesses at all the private samples, each column drawn from its own distribution."""
    generator = torch_stream(population.seed, "baseline")
    needed = BASELINE_DRAWS * population.count
    shuffled = torch.randperm(max(needed, len(known)), generator=generator)
    chosen = shuffled[:needed] % len(known)
    return list(known[chosen].view(BASELINE_DRAWS, -1, *population.shape))


def withhold_failure(record: Record, inversion: Inversion) -> None:
    """Keep the low scores of a failed attack from reading as safety.

    `solve` stands for what a server can do, so its scores are withheld. Whoever picks another
    inversion asks what that one gets. Either way the main score stays, as `attack_SCORE`.
    """
    score = "psnr" if "psnr" in record.metrics else "cell_accuracy"
    record.metrics[f"attack_{score}"] = record.metrics[score]
    if not isinstance(inversion, Solve):
        if _is_low(record, score):
            caution = "A low score shows that this attack failed, and is no sign of safety."
            withhold(record, [Doubt(NO_SIGNAL, caution)])
        return

    doubts = _doubts_on(record, score)
    if any(doubt.kind == NO_SIGNAL for doubt in doubts):
        record.details["conclusive"] = False
    if "parties" in record.tables and (doubts or not record.details["conclusive"]):
        _withhold_low_parties(record.tables["parties"])
    withhold(record, doubts)


def _doubts_on(record: Record, score: str) -> list[Doubt]:
    metrics = record.metrics
    reached = _in_words(score, metrics[score])
    anchored = f"anchored_{score}"
    if not _is_low(record, score):
        peer = metrics.get(f"peer_{score}", 0)
        if peer <= metrics[score] + NOTABLE:
            return []
        text = f"The attack reached {reached}, but TabLeak's method {_in_words(score, peer)}."
        return [Doubt(BEATEN, text, SCORES, peer)]
    if anchored in metrics and not _is_low(record, anchored):
        text = (
            f"The attack reached only {reached}, but a server that knew the offsets that batch "
            f"norm hides would reach {_in_words(score, metrics[anchored])}."
        )
        return [Doubt(BEATEN, text, SCORES, metrics[anchored])]
    touched = [*SCORES, anchored]
    if metrics.get("label_accuracy") != 1:
        touched.append("label_accuracy")
    text = (
        f"Not measured: the attack failed, and reached only {reached}. That is no sign of safety, "
        "since a better attack, or a server that watches for longer, may recover more."
    )
    return [Doubt(NO_SIGNAL, text, touched)]


def _is_low(record: Record, metric: str) -> bool:
    if metric.endswith("psnr"):
        return record.metrics[metric] < RECOGNISABLE_DB
    return record.metrics[metric] < _halfway_to_all(record.metrics["baseline_cell_accuracy"])


def _in_words(score: str, value: float) -> str:
    return f"{value:.1f} dB" if score == "psnr" else f"{value:.0%} of the cells"


def _withhold_low_parties(parties: pd.DataFrame) -> None:
    """The attack may have failed on some clients alone."""
    found = parties["cell_accuracy"]
    is_low = found < _halfway_to_all(parties["baseline_cell_accuracy"])
    if is_low.any():
        parties["attack_cell_accuracy"] = found
        parties["cell_accuracy"] = found.mask(is_low)


def _halfway_to_all(baseline: float) -> float:
    return (1 + baseline) / 2
