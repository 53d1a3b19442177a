"""Corner search, with a prior on the model's slopes that is learned from counted queries."""

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack, Incumbents, corner_of, unit_rms
from vfl_repro.evasion.oracle import Oracle
from vfl_repro.evasion.settings import CornerSettings

# How far one sample's slopes stray from the shared ones, as a ratio of variances.
SAMPLE_SPREAD = 1.0
MAX_OBSERVATIONS = 256  # a batch's update solves a system of this size
TEACHING_STEPS = 48  # later steps crowd around one corner, and would only slow the attack
AIMING_STEPS = (2, 4, 8, 16, 32)  # at these the search jumps to the model's best corner
HALVING_STEPS = 150  # a query flips half as many columns after each run of this many
FORGETTING = 0.003  # slopes change as the corner moves, so certainty about them fades


class Corner(CornerSettings, Attack):
    """Starts each sample at the corner that earlier samples point to, and improves on it.

    Every reply updates a linear model of the sample's scores. The next query flips the columns
    that this model, with a bonus for its uncertainty, expects to help most.

    Args:
        blocks: A query at first flips one in this many columns.
        optimism: The weight of the uncertainty in choosing them.
        restart: The queries after which the search begins anew, to escape local optima. None is
            two for each column, and at least 150.
    """

    has_memory = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._prior: SlopePrior | None = None

    @property
    def min_queries(self) -> int:
        return 2

    def reset(self) -> None:
        self._prior = None

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        if self._prior is None:
            self._prior = SlopePrior(oracle.classes, oracle.joint_width, oracle.device)
        best = Incumbents(oracle)
        search = _Search(oracle, self._prior, generator)
        width = len(oracle.columns)
        period = self.restart or max(HALVING_STEPS, 2 * width)
        step = 0
        while len(samples := oracle.active()):
            attempt, age = divmod(step, period)
            if step == 0:
                points = torch.zeros_like(best.points[samples])
            elif age == 0:
                points = search.restart(samples, attempt)
            elif step in AIMING_STEPS:
                points = search.aim(samples)
            else:
                flips = max(1, round(width / self.blocks * 0.5 ** (age // HALVING_STEPS)))
                points = search.flip(samples, flips, self.optimism)
            reply = oracle.query(samples, points.unsqueeze(1))
            best.keep(samples, points, reply.loss.squeeze(1))
            scores = reply.scores.squeeze(1)
            search.observe(samples, points, scores, fresh=age == 0, teach=step < TEACHING_STEPS)
            step += 1
        return best.points


class SlopePrior:
    """A Kalman filter, with diagonal covariance, over the top model's mean Jacobian.

    It covers all clients' columns, so what one arm teaches serves every arm that shares a client.
    Variances are in units of the prior's, which spares knowing the model's scale.
    """

    def __init__(self, classes: int, width: int, device: torch.device) -> None:
        self.slopes = torch.zeros(classes, width, device=device)
        self.variance = torch.ones(width, device=device)

    def update(self, columns: Tensor, moves: Tensor, changes: Tensor) -> None:
        """Learn from (rows, columns) moves and the (rows, classes) changes in score they caused."""
        lengths = moves.norm(dim=1, keepdim=True)
        usable = (lengths.squeeze(1) > 0).nonzero().squeeze(1)[:MAX_OBSERVATIONS]
        moves = moves[usable] / lengths[usable]
        changes = changes[usable] / lengths[usable]
        weighted = moves * self.variance[columns]
        innovation = weighted @ moves.T
        innovation.diagonal().add_(SAMPLE_SPREAD)
        gain = torch.cholesky_solve(weighted, torch.linalg.cholesky(innovation))
        self.slopes[:, columns] += (changes - moves @ self.slopes[:, columns].T).T @ gain
        self.variance[columns] -= (gain * weighted).sum(0)


class _Search:
    """Per sample: the current corner, its scores, and how its slopes differ from the prior's."""

    def __init__(self, oracle: Oracle, prior: SlopePrior, generator: torch.Generator) -> None:
        self.oracle = oracle
        self.prior = prior
        self.generator = generator
        count, width = oracle.embeddings.shape
        self.points = torch.zeros_like(oracle.embeddings)
        self.scores = self.points.new_zeros(count, oracle.classes)
        self.shared = prior.slopes[:, oracle.columns]
        self.own = self.points.new_zeros(count, oracle.classes, width)
        self.variance = torch.full_like(self.points, SAMPLE_SPREAD)
        self.classes = torch.arange(oracle.classes, device=oracle.device)
        self.rivals = self.classes != oracle.goals.unsqueeze(1)
        self.ranked_rivals = torch.empty(0)

    def restart(self, samples: Tensor, attempt: int) -> Tensor:
        """A noisy aim from the prior alone. Without a target, at each rival class in turn."""
        if not self.oracle.targeted:
            if attempt == 1:
                everyone = torch.arange(len(self.points), device=self.oracle.device)
                reach = self._reach(everyone).masked_fill(~self.rivals, -torch.inf)
                self.ranked_rivals = reach.argsort(dim=1, descending=True, stable=True)
            rival = self.ranked_rivals[samples, attempt % (self.oracle.classes - 1)]
            self.rivals[samples] = self.classes == rival.unsqueeze(1)
        self.own[samples] = 0.0
        self.variance[samples] = SAMPLE_SPREAD
        gradient = unit_rms(self._gradient(samples, self.scores[samples]))
        noise = torch.randn(gradient.shape, generator=self.generator).to(gradient.device)
        return corner_of(noise - gradient)

    def aim(self, samples: Tensor) -> Tensor:
        """The best corner by the linear model."""
        scores = self.scores[samples] if self.oracle.targeted else self._reach(samples)
        return corner_of(-self._gradient(samples, scores))

    def flip(self, samples: Tensor, flips: int, optimism: float) -> Tensor:
        """The current corner, with its `flips` most promising columns flipped."""
        points = self.points[samples]
        uncertainty = (self.variance[samples] + self.prior.variance[self.oracle.columns]).sqrt()
        uncertainty *= 0.5 + torch.rand(uncertainty.shape, generator=self.generator).to(
            uncertainty.device
        )
        promise = points * unit_rms(self._gradient(samples, self.scores[samples]))
        chosen = (promise + optimism * uncertainty).topk(flips, dim=1, sorted=False).indices
        return points.scatter(1, chosen, -corner_of(points.gather(1, chosen)))

    def observe(
        self, samples: Tensor, points: Tensor, scores: Tensor, fresh: bool, teach: bool
    ) -> None:
        """Learn from the replies, and move where they are better, or anyway if `fresh`."""
        answered = ~scores[:, :1].isnan()
        before = self.scores[samples]
        # Centred log-probabilities are centred logits, which are nearly linear in the embeddings.
        scores = torch.where(answered, scores - scores.mean(1, keepdim=True), before)
        if not fresh:
            moves = (points - self.points[samples]) * self.oracle.epsilon[samples, None] * answered
            self._learn(samples, moves, scores - before, teach)
            better = self._loss(samples, scores) < self._loss(samples, before)
            samples = samples[better]
            points = points[better]
            scores = scores[better]
        self.points[samples] = points
        self.scores[samples] = scores

    def _learn(self, samples: Tensor, moves: Tensor, changes: Tensor, teach: bool) -> None:
        """A Kalman step on each sample's own slopes and, if `teach`, on the shared ones."""
        if teach:
            self.prior.update(self.oracle.columns, moves, changes)
            self.shared = self.prior.slopes[:, self.oracle.columns]
        own = self.own[samples]
        variance = self.variance[samples]
        surprise = changes - moves @ self.shared.T - (own @ moves.unsqueeze(2)).squeeze(2)
        weighted = moves * variance
        gain = weighted / (1.01 * (weighted * moves).sum(1, keepdim=True) + 1e-20)
        self.own[samples] = own.addcmul_(surprise.unsqueeze(2), gain.unsqueeze(1))
        variance -= gain * weighted
        self.variance[samples] = variance + FORGETTING * (SAMPLE_SPREAD - variance)

    def _reach(self, samples: Tensor) -> Tensor:
        """Each class's score at the corner where the linear model gives it the largest lead."""
        slopes = self.own[samples] + self.shared
        lead = slopes - slopes.take_along_dim(self.oracle.goals[samples].view(-1, 1, 1), dim=1)
        gain = (lead.abs() - lead * self.points[samples].unsqueeze(1)).sum(2)
        return self.scores[samples] + self.oracle.epsilon[samples, None] * gain

    def _loss(self, samples: Tensor, scores: Tensor) -> Tensor:
        """A soft margin, which also rewards progress against the second-strongest rival."""
        rival = scores.masked_fill(~self.rivals[samples], -torch.inf).logsumexp(1)
        lead = rival - scores.gather(1, self.oracle.goals[samples, None]).squeeze(1)
        return lead if self.oracle.targeted else -lead

    def _gradient(self, samples: Tensor, scores: Tensor) -> Tensor:
        """Of `_loss`, by the linear model."""
        weights = scores.masked_fill(~self.rivals[samples], -torch.inf).softmax(1)
        weights.scatter_(1, self.oracle.goals[samples, None], -1.0)
        gradient = weights @ self.shared + (weights.unsqueeze(1) @ self.own[samples]).squeeze(1)
        return gradient if self.oracle.targeted else -gradient
