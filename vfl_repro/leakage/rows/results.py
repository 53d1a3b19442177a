"""A recovery's scores, beside a baseline's and the peer's, as a record."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vfl_repro.leakage.inversion import Recovery
from vfl_repro.leakage.rows.population import Population
from vfl_repro.leakage.rows.scores import TOLERANCE, Cells, CellScorer
from vfl_repro.leakage.sample import Labelled
from vfl_repro.leakage.scores import SHOWN, pairing, pictures, psnr, score_images, summarise
from vfl_repro.leakage.server import Knowledge
from vfl_repro.leakage.trial import Trial
from vfl_repro.records.record import Record
from vfl_repro.support.randomness import torch_stream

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
        self.population, self.private, self.known = population, private, knowledge.marginals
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
        true, guess = self.private[0].float(), recovery.images.cpu()
        anchored = guess - (guess - true).median(0).values
        if self.scorer is None:
            return {"anchored_psnr": float(psnr(anchored.clamp(0, 1), true).mean())}
        return {"anchored_cell_accuracy": float(self.scorer.score(anchored).right.mean())}

    def _baselines(self) -> list[Tensor]:
        """Rows drawn from each column's marginal."""
        population, known = self.population, self.known
        generator = torch_stream(population.seed, "baseline")
        size = BASELINE_DRAWS * population.count
        chosen = torch.randperm(max(size, len(known)), generator=generator)[:size] % len(known)
        return list(known[chosen].view(BASELINE_DRAWS, -1, *population.shape))

    def _add_cells(
        self, record: Record, recovery: Recovery, peer: Recovery | None, scorer: CellScorer
    ) -> None:
        cells, labels = scorer.score(recovery.images), self.private[1].numpy()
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
        images, labels = self.private[0].float().clamp(0, 1), self.private[1]
        scores, recovered = score_images(recovery, images, labels)
        scores.insert(1, "dataset_index", self.population.order[: len(images)])
        mean = self.known.mean(0).view(self.population.shape).expand_as(images)
        record.metrics |= summarise(scores)
        plain = score_images(Recovery(mean, True), images, labels)[0]
        record.metrics["baseline_psnr"] = float(plain["psnr"].mean())
        record.images = pictures(images, recovered, scores)
        layout, spread = self.population.layout, self.known.std(0).mean()

        def right(guess: Recovery) -> list[float]:
            gaps = (guess.images.cpu()[pairing(guess, images)] - images).abs()
            return [float(part.double().mean()) for part in layout.cut(gaps <= TOLERANCE * spread)]

        parties = {"party": [client.name for client in self.population.data.clients]}
        drawn = np.mean([right(Recovery(one, False)) for one in self._baselines()], 0)
        shares = {"cell_accuracy": right(recovery), "baseline_cell_accuracy": drawn}
        record.tables |= {"images": scores, "parties": pd.DataFrame({**parties, **shares})}
