"""inversion=solve: the choice between its route through convolutions and the one for any model."""

from collections.abc import Collection
from dataclasses import replace

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State
from vfl_repro.leakage.layouts import Shares
from vfl_repro.leakage.network import first_linears
from vfl_repro.leakage.rows.solver import RowSolver
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.settings import SolveSettings
from vfl_repro.leakage.solve.images import ImageSolver


class Solve(SolveSettings, Inversion):
    """Recovers the samples from what enters the model's linear layers. It needs no labels.

    Args:
        steps: The most steps of descent for each sample.
    """

    def default_rounds(self, setting: Setting) -> int:
        route = RowSolver if isinstance(setting.layout, Shares) else ImageSolver
        return route(self.steps).default_rounds(setting)

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        route, _ = self._choose(setting, model)
        return route.check(setting, model, rounds)

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.route, self.reasons = self._choose(setting, model)
        self.route.start(setting, model, rounds)

    def _choose(self, setting: Setting, model: Federation) -> tuple[Inversion, tuple[str, ...]]:
        """The route, and a finding if images cannot take the exact one."""
        if isinstance(setting.layout, Shares):
            return RowSolver(self.steps), ()
        obstacle = _obstacle(setting, model)
        if obstacle is None:
            return ImageSolver(self.steps), ()
        finding = f"The exact route of solve does not apply: {obstacle}. It took its general one."
        return RowSolver(self.steps), (finding,)

    def watched(self) -> Collection[str] | None:
        return self.route.watched()

    def observe(self, observation: Observation) -> None:
        self.route.observe(observation)

    def has_seen_enough(self) -> bool:
        return self.route.has_seen_enough()

    def refine(self) -> bool:
        return self.route.refine()

    def share_refined(self) -> float:
        return self.route.share_refined()

    def states(self) -> dict[str, State]:
        return self.route.states()

    def recovery(self) -> Recovery:
        recovery = self.route.recovery()
        return replace(recovery, findings=self.reasons + recovery.findings)


def _obstacle(setting: Setting, model: Federation) -> str | None:
    try:
        width = first_linears(model)[0].layer.out_features
    except UserError:
        return "the bottoms are not nn.Sequential with first nn.Linear of one size and a bias"
    if setting.batch_size > width:
        return f"the batch is wider than the layer, which has {width} units"
    return None
