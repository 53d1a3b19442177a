"""How a study declares itself. The runner, the gate, dashboards and pages read only this."""

import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

from vfl_repro.errors import UserError
from vfl_repro.records.overrides import part_key, spelled
from vfl_repro.support.settings import Settings, checked

if TYPE_CHECKING:
    import pandas as pd

    from vfl_repro.records.record import Record
    from vfl_repro.records.tracking import Tracker

T = TypeVar("T")
Worse = Literal["higher", "lower"]
RiskTo = Literal["us", "partners", "people"]


@dataclass(frozen=True)
class Metric:
    """One of a record's `metrics`, as people see it.

    Args:
        name: Its key in `metrics`.
        label: What tables call it. One without a label is not shown in them.
        worse: "higher" or "lower", for a metric that measures harm or safety.
        baseline: The metric that says what the same attacker gets without the federation.
        compared: Whether a comparison of runs prints it.
        at_most: Its largest value, by which a gate catches a limit written in percent.
    """

    name: str
    label: str = ""
    worse: Worse | None = None
    baseline: str | None = None
    compared: bool = False
    at_most: float | None = 1.0

    def __post_init__(self) -> None:
        checked(f"The metric {self.name}: worse", self.worse, Worse | None)


@dataclass(frozen=True)
class Curve:
    """A line that reports and dashboards plot.

    Args:
        y: A column of the record's `table`.
        ylabel: What to call it.
        x: The column that it is plotted against.
        xlabel: What to call that.
        table: "rounds", or a key of the record's `tables`.
        averaged: Whether to smooth noisy rounds.
        log_x: Whether the x axis is logarithmic.
    """

    y: str
    ylabel: str
    x: str = "round"
    xlabel: str = "Round"
    table: str = "rounds"
    averaged: bool = False
    log_x: bool = False


@dataclass(frozen=True)
class Dashboard:
    """wandb panels by title: the logged `curves` by round, `results` as bars, and `images`."""

    curves: Mapping[str, Sequence[str]]
    results: Mapping[str, Sequence[str]]
    images: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Fix:
    """A defence that an audit tries against a finding.

    Args:
        name: Its option in the config group `defense`.
        target: Its class's import path.
        advice: What it does, as an order: "Add noise to the gradients".
        settings: Its arguments, where they are not the defaults.
    """

    name: str
    target: str
    advice: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def overrides(self) -> list[str]:
        return overrides_for([self])


def overrides_for(fixes: Sequence[Fix]) -> list[str]:
    """What a command needs for these defences together."""
    names = [fix.name for fix in fixes]
    if len(fixes) > 1:
        overrides = [f"defense=[{','.join(names)}]"]
        groups = [f"defense.{part_key(name)}" for name in names]
    else:
        overrides = [f"defense={name}" for name in names]
        groups = ["defense"] * len(fixes)
    for group, fix in zip(groups, fixes, strict=True):
        overrides += [f"{group}.{key}={spelled(value)}" for key, value in fix.settings.items()]
    return overrides


@dataclass(frozen=True, kw_only=True)
class Check:
    """A threat that `study=audit` measures for each party that is not trusted.

    Args:
        name: Its name in the audit's `checks` and findings.
        title: What the attacker does: "Reading the labels".
        who: The attacker.
        assumption: What it takes, after "if it": "keeps the gradients that it is sent".
        harm: What a broken finding means, after `when`: "a party can read the labels".
        aside: A condition that its finding states first: "Only if gradients are shared."
        risk_to: Who is harmed: "us", who run the server, our "partners", or the data's "people".
        sentences: By metric, how a finding reads, with {party}, {found} and {baseline}.
        metrics: Those that a gate may name.
        fixes: The defences to try.
        measure: Takes an `Examination` and a party's number from 0, and returns a `Finding`.
        when: When the harm is done.
        by_party: False if the attacker is no party. It is then measured once, for the first.
        is_dear: Whether it trains anew for each party, so that the other checks go first.
        on_trees: What takes its place, under the same name, for a model of trees.
    """

    name: str
    title: str
    who: str = "Any one party"
    assumption: str
    harm: str = ""
    aside: str = ""
    risk_to: RiskTo = "us"
    sentences: Mapping[str, str] = field(default_factory=dict)
    metrics: Sequence[Metric] = ()
    fixes: Sequence[Fix] = ()
    measure: Callable[..., Any] | None = None
    when: str = "In training"
    by_party: bool = True
    is_dear: bool = False
    on_trees: "Check | None" = None

    def __post_init__(self) -> None:
        checked(f"The check {self.name}: risk_to", self.risk_to, RiskTo)


@dataclass
class Context:
    """Where and how a study runs. The command and the Python calls each make one.

    Args:
        tracker: Its `log(row)` sends one round to wandb.
        folder: The run's own folder, if it has one.
        checkpoint_path: Where long work may save its state, until the record is written.
        config: The run's resolved config.
        choices: The option that was chosen in each config group.
        overrides: Those of the command, as typed.
        identity: A hash of each thing that the result depends on.
        started: When the run began, by `time.monotonic`.
        in_sweep: Whether it is a job of a sweep.
        plots: Whether its report has plots.
        public_data: Whether its rows may go to wandb.
        command_for: The command that audits again under some fixes.
        model_for: The model that this command would build, or None if it is the subject's.
    """

    tracker: "Tracker"
    folder: Path | None = None
    checkpoint_path: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    choices: Mapping[str, str] = field(default_factory=dict)
    overrides: Sequence[str] = ()
    identity: dict[str, str] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    in_sweep: bool = False
    plots: bool = True
    public_data: bool = False
    command_for: Callable[[Sequence[Fix]], str] = lambda fixes: ""
    model_for: Callable[[Sequence[Fix]], Any] = lambda fixes: None

    def log_rounds(self, rounds: "pd.DataFrame") -> None:
        """Send a finished table of rounds to wandb. Its column `round` is the x axis."""
        for row in rounds.to_dict("records"):
            self.tracker.log(row)

    def part(self, group: str, built: object, kind: Callable[..., T]) -> T:
        """What a config group built, once it is seen to be a `kind`."""
        if not isinstance(built, cast(type, kind)):
            raise UserError(
                f"{group}={self.choices.get(group, type(built).__name__)} does not work with "
                f"study={self.config.get('study')}. See the options in `vfl-repro --help`."
            )
        return cast(T, built)


class Probes:
    """Short measurements for a dry run, shared by the jobs of one dataset and model.

    `scale` is how many times larger the real data is than the probed, which took `loading` seconds.
    """

    def __init__(self, loading: float, scale: float) -> None:
        self.loading = loading
        self.scale = scale
        self.found: dict[str, Any] = {}

    def once(self, key: object, measure: Callable[[], T]) -> T:
        if repr(key) not in self.found:
            self.found[repr(key)] = measure()
        return self.found[repr(key)]

    @staticmethod
    def timed(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started


class Study(Settings):
    """The base of a study: a dataclass whose fields are its config keys.

    A field of type `Any` that is named after a config group gets what that group builds.

    Attributes:
        name: Its name in records, reports and wandb.
        metrics: What its records' `metrics` hold, in the order in which tables show them.
        curves: What comparisons plot over seeds.
        audit_checks: What it adds to an audit.
    """

    name: ClassVar[str]
    metrics: ClassVar[Sequence[Metric]] = ()
    curves: ClassVar[Sequence[Curve]] = ()
    audit_checks: ClassVar[Sequence[Check]] = ()
    takes_images: ClassVar[bool] = False  # whole ones, if the model is built for them
    refuses_other_keys: ClassVar[bool] = False

    def check_data(self, data: Any) -> None:
        """Refuse settings that do not fit the data. The command asks before it loads torch."""

    def run(self, subject: Any, context: Context) -> "Record":
        """Measure `subject`, which is None if the study's config has no dataset and model."""
        raise NotImplementedError

    def cost(self, subject: Any, context: Context, probes: Probes) -> float:
        """About how many seconds `run` takes, for a figure's dry run."""
        raise UserError(f"study={self.name} does not estimate its time.")

    @classmethod
    def dashboard(cls) -> Dashboard | None:
        curves = {curve.ylabel: [curve.y] for curve in cls.curves if curve.x == "round"}
        results = {
            metric.label: [f"result/{name}" for name in (metric.name, metric.baseline) if name]
            for metric in cls.metrics
            if metric.label
        }
        return Dashboard(curves, results)


@cache
def built_in_studies() -> dict[str, type[Study]]:
    """Each package declares its study as `STUDY` in its study.py, which imports no torch."""
    package = Path(__file__).parents[1]
    owners = sorted(path.parent.name for path in package.glob("*/study.py"))
    studies = [importlib.import_module(f"vfl_repro.{owner}.study").STUDY for owner in owners]
    return {study.name: study for study in studies}


def built_in_checks() -> dict[str, Check]:
    studies = built_in_studies().values()
    checks = [check for study in studies for check in study.audit_checks]
    return {check.name: check for check in sorted(checks, key=lambda check: check.is_dear)}


@dataclass(frozen=True)
class Declared:
    """What views need to know of a record's study and checks.

    A record stores this for those of a user, so that it opens without the user's code.
    """

    metrics: Sequence[Metric] = ()
    curves: Sequence[Curve] = ()
    checks: Sequence[Check] = ()

    def stored(self) -> dict[str, Any]:
        words = [
            "name",
            "title",
            "who",
            "assumption",
            "harm",
            "aside",
            "risk_to",
            "sentences",
            "when",
        ]
        return {
            "metrics": [asdict(metric) for metric in self.metrics],
            "curves": [asdict(curve) for curve in self.curves],
            "checks": [{name: getattr(check, name) for name in words} for check in self.checks],
        }

    @staticmethod
    def of(*records: "Record") -> "Declared":
        """For records of one study."""
        study = built_in_studies().get(records[0].study, Study)
        metrics = {metric.name: metric for metric in study.metrics}
        curves = dict.fromkeys(study.curves)
        checks = built_in_checks()
        for record in records:
            own = record.details.get("declared", {})
            metrics |= {given["name"]: Metric(**given) for given in own.get("metrics", ())}
            curves |= dict.fromkeys(Curve(**given) for given in own.get("curves", ()))
            checks |= {given["name"]: Check(**given) for given in own.get("checks", ())}
        return Declared(list(metrics.values()), list(curves), list(checks.values()))

    @property
    def labels(self) -> dict[str, str]:
        return {metric.name: metric.label for metric in self.metrics if metric.label}

    @property
    def compared(self) -> list[str]:
        return [metric.name for metric in self.metrics if metric.compared]

    def check(self, name: str) -> Check:
        return next(check for check in self.checks if check.name == name)
