"""A recovery's scores, beside a baseline's and the peer's, as a record.

How many cells of the private rows came back, by TabLeak's rule (Vero et al. 2023).

Keeping a failed attack from reading as safety.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Recovery, require_finite
from vfl_repro.leakage.population import Population
from vfl_repro.leakage.sample import Labelled
from vfl_repro.leakage.scores import SHOWN, pairing, pictures, psnr, score_images, summarise
from vfl_repro.leakage.server import Knowledge
from vfl_repro.leakage.trial import Trial
from vfl_repro.records.record import Record
from vfl_repro.support.randomness import torch_stream

TOLERANCE, EXACT = 0.319, 0.01  # of a column's standard deviation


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
        values = self._decoded(guess)
        hits = np.zeros((len(guess), len(guess)), np.float32)
        for number, column in enumerate(values):
            gaps = self._gaps(number, self.true[number][:, None], column)
            # Among equally right pairings, the one with the most exact cells.
            hits += (gaps <= TOLERANCE) + np.float32(1e-3 / len(values)) * (gaps <= EXACT)
        hits += np.eye(len(guess), dtype=np.float32) / 100  # a tie goes to the guess's own order
        order = linear_sum_assignment(hits, maximize=True)[1]
        values = [column[order] for column in values]
        gaps = np.stack([self._gaps(n, self.true[n], one) for n, one in enumerate(values)], axis=1)
        return Cells(order, values, gaps <= TOLERANCE, gaps <= EXACT)

    def side_by_side(self, cells: Cells) -> pd.DataFrame:
        """Each true row above its recovery, under the columns' names."""
        count = len(cells.order)
        names = pd.Series([column.name for column in self.columns])
        parties = pd.Series([column.party for column in self.columns])
        clashes = names.duplicated(keep=False) | names.isin(["row", "kind"])
        table = {"row": np.arange(count).repeat(2), "kind": ["true", "recovered"] * count}
        for name, *pair in zip(
            names.mask(clashes, parties + ": " + names), self.true, cells.values, strict=True
        ):
            table[name] = np.stack(pair, axis=1).ravel()
        return pd.DataFrame(table)

    def _decoded(self, samples: Tensor) -> list[np.ndarray]:
        features = self.population.features(samples)
        return [column.coding.cells(features[:, column.features]) for column in self.columns]

    def _gaps(self, number: int, true: np.ndarray, guess: np.ndarray) -> np.ndarray:
        column = self.columns[number]
        if column.coding.categories:
            return (true != guess).astype(np.float32)
        # A constant column counts as right, for the baseline too.
        return np.abs(true - guess) / (column.spread or np.inf)


RECOGNISABLE_DB = 20
SCORES = (
    *("cell_accuracy", "anchored_cell_accuracy", "row_accuracy", "exact_share"),
    *("psnr", "anchored_psnr", "psnr_min", "psnr_paper", "ssim"),
)


def withhold(record: Record, defense: GradientDefense) -> list[str]:
    """Take out low scores that only show that `solve` failed, and return the note that says so.

    A baseline's failure is the measurement, and so is one against a defence, if the attack applies.
    """
    metrics = record.metrics
    defended = defense.changes_gradients or defense.hides_indices
    measures = "usable_layers" not in metrics or (defended and metrics["usable_layers"] > 0)
    score = "psnr" if "psnr" in metrics else "cell_accuracy"
    bar = RECOGNISABLE_DB if score == "psnr" else (1 + metrics["baseline_cell_accuracy"]) / 2
    low = max(metrics[score], metrics.get(f"anchored_{score}", 0)) < bar
    if measures:
        return ["A low score shows that this attack failed, and is no sign of safety."] * bool(low)
    if (low or not metrics["explained"]) and (parties := record.tables.get("parties")) is not None:
        found = parties["cell_accuracy"]
        parties["cell_accuracy"] = found.where(found >= (1 + parties["baseline_cell_accuracy"]) / 2)
    if not low:
        return []
    reached = (
        f"{metrics[score]:.1f} dB" if score == "psnr" else f"{metrics[score]:.0%} of the cells"
    )
    metrics |= {name: None for name in SCORES if name in metrics}
    record.details["conclusive"] = False
    return [
        f"Not measured: the attack failed on this model and reached only {reached}. That is no "
        "sign of safety, so no score is given."
    ]


BASELINE_DRAWS = 3


class TableTrial(Trial):
    measures = ("cell_accuracy",)

    def __init__(self, scorer: CellScorer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.scorer = scorer
        self.last: tuple[Tensor, float] | None = None

    def measure(self, recovery: Recovery) -> list[float]:
        if self.last is None or not self.last[0].equal(recovery.images):
            cells = self.scorer.score(recovery.images)
            self.last = recovery.images.clone(), float(cells.right.mean())
        return [self.last[1]]


class Results:
    def __init__(self, population: Population, private: Labelled, knowledge: Knowledge) -> None:
        self.population = population
        self.private = private
        self.known = knowledge.marginals
        self.scorer = CellScorer(population, private[0]) if population.is_table else None

    def record(self, recovery: Recovery, trial: Trial, peer: Recovery | None) -> Record:
        record = Record("leakage", {}, trial.round_table(), tables={"timeline": trial.timeline()})
        if self.scorer is None:
            self._add_images(record, recovery)
        else:
            self._add_cells(record, recovery, peer, self.scorer)
        if recovery.ordered and recovery.metrics.get("hidden_offsets"):
            record.metrics |= self._anchored(recovery)
        record.metrics |= recovery.metrics
        record.metrics["rounds_observed"] = len(trial.losses)
        record.metrics["attack_seconds"] = trial.seconds["attack"]
        explained = bool(recovery.metrics.get("explained"))
        record.details |= {"ordered": recovery.ordered, "shown": SHOWN, "conclusive": explained}
        return record

    def _anchored(self, recovery: Recovery) -> dict[str, float]:
        """With each column's offset put right, as a server could that knew a few of the samples."""
        true = self.private[0].float()
        guess = recovery.images.cpu()
        anchored = guess - (guess - true).median(0).values
        if self.scorer is None:
            return {"anchored_psnr": float(psnr(anchored.clamp(0, 1), true).mean())}
        return {"anchored_cell_accuracy": float(self.scorer.score(anchored).right.mean())}

    def _baselines(self) -> list[Tensor]:
        """Rows drawn from each column's marginal."""
        population = self.population
        known = self.known
        generator = torch_stream(population.seed, "baseline")
        size = BASELINE_DRAWS * population.count
        chosen = torch.randperm(max(size, len(known)), generator=generator)[:size] % len(known)
        return list(known[chosen].view(BASELINE_DRAWS, -1, *population.shape))

    def _add_cells(
        self, record: Record, recovery: Recovery, peer: Recovery | None, scorer: CellScorer
    ) -> None:
        cells = scorer.score(recovery.images)
        labels = self.private[1].numpy()
        columns = pd.DataFrame(
            [(c.party, c.name) for c in scorer.columns], None, ["party", "column"]
        )
        columns["cell_accuracy"] = cells.right.mean(0)
        drawn = [scorer.score(one).right for one in self._baselines()]
        columns["baseline_cell_accuracy"] = np.mean(drawn, (0, 1))
        if peer is not None:
            columns["peer_cell_accuracy"] = scorer.score(peer.images).right.mean(0)
        rows = self._rows(cells)
        record.metrics |= columns.mean(numeric_only=True).to_dict()
        record.metrics["row_accuracy"] = float(cells.right.all(1).mean())
        record.metrics["exact_share"] = float(rows["exact"].mean())
        if recovery.labels is not None:
            guessed = recovery.labels.cpu().numpy()[
                slice(None) if recovery.ordered else cells.order
            ]
            record.metrics["label_accuracy"] = float((guessed == labels).mean())
        parties = columns.groupby("party", sort=False).mean(numeric_only=True).reset_index()
        record.tables |= {"columns": columns, "parties": parties, "rows": rows}
        record.tables["cells"] = scorer.side_by_side(cells)

    def _rows(self, cells: Cells) -> pd.DataFrame:
        count = len(cells.order)
        scores = {"cell_accuracy": cells.right.mean(1), "exact": cells.exact.all(1)}
        places = {"row": range(count), "dataset_index": self.population.order[:count]}
        return pd.DataFrame({**places, **scores})

    def _add_images(self, record: Record, recovery: Recovery) -> None:
        images = self.private[0].float().clamp(0, 1)
        labels = self.private[1]
        scores, recovered = score_images(recovery, images, labels)
        scores.insert(1, "dataset_index", self.population.order[: len(images)])
        mean = self.known.mean(0).view(self.population.shape).expand_as(images)
        record.metrics |= summarise(scores)
        plain = score_images(Recovery(mean, True), images, labels)[0]
        record.metrics["baseline_psnr"] = float(plain["psnr"].mean())
        record.images = pictures(images, recovered, scores)
        layout = self.population.layout
        spread = self.known.std(0).mean()

        def right(guess: Recovery) -> list[float]:
            gaps = (guess.images.cpu()[pairing(guess, images)] - images).abs()
            return [float(part.double().mean()) for part in layout.cut(gaps <= TOLERANCE * spread)]

        parties = {"party": [client.name for client in self.population.data.clients]}
        drawn = np.mean([right(Recovery(one, False)) for one in self._baselines()], 0)
        shares = {"cell_accuracy": right(recovery), "baseline_cell_accuracy": drawn}
        record.tables |= {"images": scores, "parties": pd.DataFrame({**parties, **shares})}
