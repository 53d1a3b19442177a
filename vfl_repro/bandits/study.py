"""study=simulation: a bandit on Gaussian arms."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.bandits.simulation import MAX_ROUNDS, GaussianArms, simulate
from vfl_repro.errors import UserError
from vfl_repro.records.declaration import Context, Curve, Dashboard, Metric, Probes, Study
from vfl_repro.records.record import Record
from vfl_repro.support.settings import Count, Natural, NonNegative, Proportion, Seed, whole_number

MAX_LOGGED_ROUNDS = 1000  # wandb takes longer over a row than the simulation does
PROBE_ROUNDS = 500
REGRET = Curve("regret", "Cumulative regret")
COMPETITIVE = Curve("competitive", "Arms in the competitive set")


@dataclass(frozen=True)
class SimulationStudy(Study):
    """The fields are the config keys of the same names; see docs/configuration.md."""

    name = "simulation"
    metrics = (
        Metric("regret", "Cumulative regret", worse="higher", compared=True, at_most=None),
        Metric("final_mean", "Mean of the arms in the last tenth", worse="lower", compared=True),
    )
    curves = (REGRET, COMPETITIVE)

    bandit: Any = None
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] = 5000
    arms: Count = 100
    clients: Annotated[int, Field(ge=1, le=1000)] | None = None
    corrupt: Count | None = None
    levels: Count = 100
    best_mean: Proportion | None = None
    variance: NonNegative = 0.1
    means_seed: Natural = 0
    seed: Seed = 0

    def run(self, subject: None, context: Context) -> Record:
        problem = self._problem()
        bandit = context.part("bandit", self.bandit, Bandit)
        rounds = simulate(bandit, problem, self.rounds, self.seed)
        stride = -(-len(rounds) // MAX_LOGGED_ROUNDS)
        context.log_rounds(rounds.iloc[(len(rounds) - 1) % stride :: stride])
        last_tenth = rounds.tail(max(1, len(rounds) // 10))
        metrics = {
            "regret": rounds["regret"].iloc[-1],
            "final_mean": problem.means[last_tenth["arm"]].mean(),
            "best_mean": problem.means.max(),
            "arms": problem.arms.count,
        }
        return Record(self.name, metrics, rounds)

    def _problem(self) -> GaussianArms:
        if (self.clients is None) != (self.corrupt is None):
            raise UserError("Give clients and corrupt together, or only arms.")
        if self.clients is None:
            arms = Arms(self.arms, 1)
        else:
            arms = Arms(self.clients, whole_number("corrupt", self.corrupt, 1, self.clients))
        return GaussianArms(
            arms,
            levels=self.levels,
            best_mean=self.best_mean,
            variance=self.variance,
            shuffle_seed=None if self.clients is None else self.means_seed,
        )

    def cost(self, subject: None, context: Context, probes: Probes) -> float:
        short = replace(self, rounds=PROBE_ROUNDS)
        kind = type(self.bandit), self.arms
        seconds = probes.once(kind, lambda: probes.timed(lambda: short.run(subject, context)))
        return seconds * self.rounds / PROBE_ROUNDS

    @classmethod
    def dashboard(cls) -> Dashboard:
        return Dashboard(
            curves={
                "Cumulative regret": ["regret"],
                "Arm played": ["arm"],
                "Competitive set (E-TS)": ["competitive"],
            },
            results={"Regret": ["result/regret"], "Mean of the last arms": ["result/final_mean"]},
        )


STUDY = SimulationStudy
