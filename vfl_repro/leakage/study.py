"""study=leakage: recover private training samples from the gradients that the server sees."""

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from vfl_repro.errors import UserError
from vfl_repro.records.declaration import (
    Check,
    Context,
    Curve,
    Dashboard,
    Fix,
    Metric,
    Probes,
    Study,
)
from vfl_repro.records.record import Record
from vfl_repro.support.settings import Count, Seed

if TYPE_CHECKING:
    from vfl_repro.federation.check import Examination, Finding
    from vfl_repro.federation.subject import ImageSubject, Subject

MAX_ROUNDS = 10**7
PROBE_STEPS = 3
CHECKED_BATCH = 16  # rows in a round of the audit's check

Rounds = Annotated[int, Field(ge=0, le=MAX_ROUNDS)]
LearningRate = Annotated[float, Field(ge=0, le=1e6)]
OptimizerName = Literal["sgd", "adam"]

METRICS = (
    Metric(
        "cell_accuracy",
        "Share of cells recovered",
        worse="higher",
        baseline="baseline_cell_accuracy",
        compared=True,
    ),
    Metric("anchored_cell_accuracy", "The same if the server knew the columns' offsets"),
    Metric(
        "baseline_cell_accuracy",
        "The same by guessing from each column's distribution",
        compared=True,
    ),
    Metric("peer_cell_accuracy", "The same by TabLeak's method", compared=True),
    Metric("attack_cell_accuracy", "The same by this attack, even if it failed", worse="higher"),
    Metric("row_accuracy", "Share of rows with every cell right", worse="higher"),
    Metric(
        "psnr",
        "Mean PSNR (dB)",
        worse="higher",
        baseline="baseline_psnr",
        compared=True,
        at_most=None,
    ),
    Metric("anchored_psnr", "The same if the server knew the pixels' offsets (dB)", at_most=None),
    Metric("baseline_psnr", "The same for the mean image (dB)", at_most=None),
    Metric(
        "attack_psnr",
        "The same by this attack, even if it failed (dB)",
        worse="higher",
        at_most=None,
    ),
    Metric("psnr_min", "Worst PSNR (dB)", worse="higher", compared=True, at_most=None),
    Metric("psnr_paper", "Mean PSNR in the CAFE paper's form (dB)", worse="higher", at_most=None),
    Metric("ssim", "Mean SSIM", worse="higher"),
    Metric("exact_share", "Share of samples recovered exactly", worse="higher", compared=True),
    Metric("label_accuracy", "Share of labels recovered", worse="higher"),
    Metric("rounds_observed", "Rounds observed", at_most=None),
    Metric("attack_seconds", "Seconds spent by the attacker", at_most=None),
    Metric("restarts", "Restarts", at_most=None),
    Metric("test_accuracy", "Test accuracy of the attacked model", worse="lower"),
    Metric(
        "defended_accuracy",
        "Test accuracy after training under the defence",
        worse="lower",
        compared=True,
    ),
    Metric("epsilon", "Differential privacy: ε", worse="higher", at_most=None),
)


def _measure(examination: "Examination", party: int) -> "Finding":
    from vfl_repro.leakage.checks import measure_gradients

    return measure_gradients(examination, party)


GRADIENTS = Check(
    name="gradients",
    title="Recovering training rows",
    who="The server",
    assumption=f"is sent the gradients of the parties' weights, in batches of {CHECKED_BATCH}",
    harm="the weights' gradients give rows away",
    aside="Only if weights' gradients are shared.",
    risk_to="partners",
    sentences={
        "cell_accuracy": "Recovers {found} of the cells of {party}. Guessing gets {baseline}."
    },
    metrics=(
        Metric(
            "cell_accuracy",
            "Gradient leak (share of cells)",
            worse="higher",
            baseline="baseline_cell_accuracy",
            compared=True,
        ),
        Metric("baseline_cell_accuracy"),
        Metric("exact_share", worse="higher"),
    ),
    fixes=tuple(
        Fix(
            "clipped_noise",
            "vfl_repro.leakage.defenses.ClippedNoise",
            "Add noise to the weights' gradients",
            {"sigma": sigma},
        )
        for sigma in (0.01, 0.1)
    ),
    measure=_measure,
)


@dataclass(frozen=True)
class LeakageStudy(Study):
    """The server watches the gradients of a training, and rebuilds its private samples.

    Args:
        federation: How workers share whole images: `Vertical` or `Horizontal`.
        inversion: The server's attack.
        defense: What the workers do to their gradients.
        images: How many samples are private, over all workers.
        batch_size: Samples in a round, over all workers.
        rounds: The most that the server watches. None follows from the inversion.
        labels_given: Whether the server knows each batch's labels.
        learning_rate, optimizer: Of the training while it watches. 0 freezes the model.
        trained_rounds: Of training before it starts to watch.
        accuracy_rounds: If set, a model is also trained this long, to measure the defence's cost.
        batch_statistics: Whether batch norm is in training mode. On tiles it never is.
        peer: Whether TabLeak's method attacks a table's rows too.
        seed: Draws the private samples, the weights, the batches and the noise.
    """

    name = "leakage"
    metrics = METRICS
    curves = (Curve("psnr", "Mean PSNR (dB)", table="timeline"),)
    audit_checks = (GRADIENTS,)
    takes_images = True

    federation: Any = None
    inversion: Any = None
    defense: Any = None
    images: Count = 80
    batch_size: Count = 40
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] | None = None
    labels_given: bool = False
    learning_rate: LearningRate = 0.0
    optimizer: OptimizerName = "sgd"
    trained_rounds: Rounds = 0
    accuracy_rounds: Rounds = 0
    batch_statistics: bool = True
    peer: bool = True
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size > self.images:
            raise UserError(
                f"batch_size={self.batch_size} is larger than images={self.images}. "
                "Lower batch_size, or use more images."
            )

    def run(self, subject: "Subject | ImageSubject", context: Context) -> Record:
        from vfl_repro.leakage.run import LeakageRun

        return LeakageRun(self, subject, context).record()

    def cost(self, subject: "Subject | ImageSubject", context: Context, probes: Probes) -> float:
        """From a few rounds and steps on one batch."""
        from vfl_repro.leakage.single_batch import SingleBatch

        inversion = copy.copy(self.inversion)
        epoch = self.images / self.batch_size
        rounds = self.rounds or epoch
        # A single-batch attack stops after one epoch, which in the probe is one round.
        scale = min(rounds, epoch) if isinstance(inversion, SingleBatch) else rounds / PROBE_STEPS
        if steps := getattr(inversion, "steps", None):
            scale *= steps / PROBE_STEPS
            inversion.steps = PROBE_STEPS
        short = replace(
            self, inversion=inversion, images=self.batch_size, rounds=PROBE_STEPS, seed=0
        )

        def probe() -> float:
            last = short.run(subject, context).tables["timeline"].iloc[-1]
            return float(last["attack_seconds"] + last["worker_seconds"])

        kind = type(inversion), type(self.federation), self.federation.workers, self.batch_size
        return probes.once(kind, probe) * scale

    @classmethod
    def dashboard(cls) -> Dashboard:
        return Dashboard(
            curves={"Training loss": ["loss"], "PSNR while watching (dB)": ["psnr", "psnr_min"]},
            results={
                "PSNR (dB)": ["result/psnr", "result/psnr_min"],
                "Images identical in 8 bits": ["result/exact_share"],
                "Cells of a table recovered": [
                    "result/cell_accuracy",
                    "result/baseline_cell_accuracy",
                ],
            },
            images={"First images": ["images/first"], "Worst images": ["images/worst"]},
        )


STUDY = LeakageStudy
