"""The round loop: a Lightning callback that runs the bandit and the attack on each test batch."""

import math
from collections.abc import Iterator
from itertools import islice, tee
from typing import Any

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer

from vfl_repro.bandits.base import Bandit, checked_choice
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.lookahead import Lookahead
from vfl_repro.evasion.rounds.metrics import Tally, client_numbers
from vfl_repro.support.progress import Advance, progress
from vfl_repro.support.runtime import quiet_trainer


class AttackRound(Callback):
    """Asks the bandit for clients, attacks the batch, feeds the reward back and logs the round.

    With `true_asr`, the ASR of every arm, it also counts the regret.
    """

    def __init__(
        self,
        lookahead: Lookahead,
        bandit: Bandit,
        tally: Tally,
        true_asr: np.ndarray | None,
        advance: Advance,
    ) -> None:
        self.lookahead = lookahead
        self.attacker = lookahead.attacker
        self.bandit = bandit
        self.tally = tally
        self.true_asr = true_asr
        self.advance = advance
        self.regret = 0.0
        self.rows: list[dict[str, Any]] = []

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: np.ndarray,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        arm = checked_choice(self.bandit)
        status = self.bandit.status()
        samples = batch[self.attacker.attackable[batch]]
        outcomes = self.lookahead.next_round(arm)
        self.tally.add_round(arm, samples, outcomes)
        successes = int(outcomes.success.sum())
        if len(samples):
            self.bandit.observe(arm, successes / len(samples))
        counted = len(batch if self.attacker.settings.asr_over == "batch" else samples)
        row: dict[str, Any] = {
            "round": batch_idx + 1,
            "arm": arm,
            "clients": client_numbers(self.attacker.arms.members(arm)),
            "samples": len(batch),
            "attacked": len(samples),
            "successes": successes,
            "asr": successes / counted if counted else math.nan,
            "asr_all": (successes + len(batch) - len(samples)) / len(batch),
            "queries": int(outcomes.queries.sum()),
            **status,
        }
        if self.true_asr is not None:
            self.regret += self.true_asr.max() - self.true_asr[arm]
            row |= {"true_asr": self.true_asr[arm], "regret": self.regret}
        self.rows.append(row)
        for logger in trainer.loggers:
            logger.log_metrics({key: value for key, value in row.items() if key != "clients"})
        self.advance()


class _Arrivals(LightningModule):
    """A batch names test samples whose embeddings are already known, so a step has no work."""

    def test_step(self, batch: np.ndarray) -> None:
        return None


def arrivals(
    pool: int, size: int, rng: np.random.Generator, resample: bool = False
) -> Iterator[np.ndarray]:
    """Endless batches: independent draws, or else shuffled passes over the pool."""
    while resample:
        yield rng.integers(pool, size=size)
    size = min(size, pool)
    while True:
        yield from rng.permutation(pool)[: pool - pool % size].reshape(-1, size)


def play_rounds(
    attacker: Attacker,
    bandit: Bandit,
    tally: Tally,
    true_asr: np.ndarray | None,
    rng: np.random.Generator,
    logger: Any,
) -> list[dict[str, Any]]:
    """A row for each round. `rng` draws the batches, and `logger` is Lightning's, or False."""
    settings = attacker.settings
    endless = arrivals(len(attacker.pool), settings.batch_size, rng, settings.resample)
    batches, coming = tee(islice(endless, settings.rounds))
    lookahead = Lookahead(attacker, coming)
    with progress("Rounds", settings.rounds) as advance:
        callback = AttackRound(lookahead, bandit, tally, true_asr=true_asr, advance=advance)
        with quiet_trainer(
            callbacks=[callback],
            logger=logger,
            limit_test_batches=settings.rounds,
            inference_mode=False,  # the white-box attack needs autograd
        ) as trainer:
            trainer.test(_Arrivals(), batches, verbose=False)
    return callback.rows
