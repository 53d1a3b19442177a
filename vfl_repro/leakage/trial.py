"""Plays the rounds between the workers and an inversion, and scores the inversion as it goes.

Its checkpoint is `$VFL_REPRO_HOME/checkpoints/KEY.safetensors`, where KEY hashes what the result
depends on and the packages' versions. So the same command resumes in any output folder, and ends
as an unbroken run does. The tensors are named GROUP/NAME: `trial` has the rows so far, `workers`
the weights and the optimiser, and the other groups are the inversion's. The single-batch attacks
are saved between batches. A damaged file starts the run again, and a finished run deletes it.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pandas as pd
import torch

from vfl_repro.federation.training import fit
from vfl_repro.leakage.inversion import Inversion, Recovery
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.scores import pairing, paper_psnr, psnr
from vfl_repro.leakage.workers import Workers
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.progress import progress

TIMELINE = ("round", "attack_seconds", "worker_seconds")

log = logging.getLogger(__name__)


class Trial:
    """One attack on one training: the only place where the private images and the inversion meet.

    It hands the inversion each round's observation, and nothing else.

    Args:
        workers: Hold the images and the model.
        inversion: The server's attack.
        rounds: The most that are played. The inversion may ask for fewer.
        checkpoint: Where the state is saved now and then, and from where a killed trial continues.
        on_round: Gets each round's number and loss, and after an epoch its scores too.
        clock: Gives the seconds by which the attacker and the workers are timed.
    """

    measures: tuple[str, ...] = ("psnr", "psnr_min", "psnr_paper")

    def __init__(
        self,
        workers: Workers,
        inversion: Inversion,
        rounds: int,
        checkpoint: Checkpoint | None = None,
        on_round: Callable[[dict[str, float]], None] = lambda row: None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.workers = workers
        self.inversion = inversion
        self.rounds = rounds
        self.checkpoint = checkpoint
        self.on_round = on_round
        self.clock = clock
        self.losses: list[float] = []
        self.points: list[list[float]] = []  # the rows of the timeline
        self.seconds = {"attack": 0.0, "worker": 0.0}

    def run(self) -> Recovery:
        """Play the rounds, let the inversion finish, and return what it recovered."""
        with self._timed("attack"):
            self.inversion.start(self.workers.setting.public(), self.workers.model, self.rounds)
        self._resume()
        if len(self.losses) < self.rounds and not self.inversion.has_seen_enough():
            fit(self._play_round, range(len(self.losses), self.rounds), "Rounds")
        self._refine()
        return self.inversion.recovery()

    def round_table(self) -> pd.DataFrame:
        """Each `round` played, from 1, with its batch's `loss`."""
        return pd.DataFrame({"round": range(1, len(self.losses) + 1), "loss": self.losses})

    def timeline(self) -> pd.DataFrame:
        """The scores after each epoch, and then after each piece of refinement."""
        table = pd.DataFrame(self.points, columns=[*TIMELINE, *self.measures])
        table = table.astype({"round": int})
        table.insert(1, "epoch", table["round"] / self.workers.setting.epoch_rounds)
        return table

    def measure(self, recovery: Recovery) -> list[float]:
        """The values of `measures`."""
        true = self.workers.images.cpu().float() / self.workers.setting.layout.peak
        recovered = recovery.images.cpu()[pairing(recovery, true)].clamp(0, 1)
        decibels = psnr(recovered, true)
        papers_decibels = paper_psnr(recovered, true)
        return [float(decibels.mean()), float(decibels.min()), float(papers_decibels.mean())]

    def _play_round(self, number: int) -> bool:
        with self._timed("worker"):
            observation, loss = self.workers.respond(number, self.inversion.watched())
        with self._timed("attack"):
            self.inversion.observe(observation)
        with self._timed("worker"):
            self.workers.update(observation)
        self.losses.append(loss)
        row = {"round": len(self.losses), "loss": loss}
        if len(self.losses) % self.workers.setting.epoch_rounds == 0:
            row |= self._score()
        self.on_round(row)
        self._save_if_due()
        return self.inversion.has_seen_enough()

    def _refine(self) -> None:
        with progress("Inverting", 100) as advance:
            shown = 0
            while True:
                with self._timed("attack"):
                    worked = self.inversion.refine()
                self._score()
                if not worked:
                    return
                self._save_if_due()
                percent = int(100 * self.inversion.share_refined())
                advance(percent - shown)
                shown = percent

    def _score(self) -> dict[str, float]:
        scores = self.measure(self.inversion.recovery())
        self.points.append([len(self.losses), *self.seconds.values(), *scores])
        return dict(zip(self.measures, scores, strict=True))

    @contextmanager
    def _timed(self, party: str) -> Iterator[None]:
        started = self.clock()
        yield
        self.seconds[party] += self.clock() - started

    def _save_if_due(self) -> None:
        if self.checkpoint is None or not self.checkpoint.is_due:
            return
        state = {
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "points": torch.tensor(self.points, dtype=torch.float64),
            "seconds": torch.tensor(list(self.seconds.values()), dtype=torch.float64),
        }
        groups = {"trial": state, "workers": self.workers.state()}
        self.checkpoint.save(groups | self.inversion.states())

    def _resume(self) -> None:
        device = device_of(self.workers.model)
        groups = self.checkpoint.load(device) if self.checkpoint else None
        if not groups:
            return
        saved = groups["trial"]
        self.losses = saved["losses"].tolist()
        self.points = saved["points"].tolist()
        self.seconds = dict(zip(self.seconds, saved["seconds"].tolist(), strict=True))
        self.workers.restore(groups.get("workers", {}))
        for name, state in self.inversion.states().items():
            state.clear()
            state.update(groups.get(name, {}))
        log.warning("Continuing from a checkpoint, after round %d.", len(self.losses))
        for number, loss in enumerate(self.losses, 1):
            self.on_round({"round": number, "loss": loss})
