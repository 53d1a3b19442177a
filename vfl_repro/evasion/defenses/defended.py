"""The model as one defence, or several, leave it."""

from vfl_repro.data.types import Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.dropping import only_hardens, remaining
from vfl_repro.evasion.defenses.harden import clipped, hardened, note_on
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.defenses.training import Clipping
from vfl_repro.evasion.victim import Victim, victim_of
from vfl_repro.federation.combined import split_off
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.own.validator import Frozen
from vfl_repro.federation.subject import Subject, noise_of
from vfl_repro.models.exported import origin_of
from vfl_repro.models.recipes import Recipe
from vfl_repro.support.identity import is_ours


def defended(
    subject: Subject, defense: TrainingDefense | None, seed: int
) -> tuple[Victim, list[str]]:
    """The model on the test rows, as it is under `defense`, and the notes on it.

    Args:
        subject: The model and its data. The model never trains on its `choosing_rows`.
        defense: It has been set `against` the threat. A plain `TrainingDefense()` trains the
            architecture afresh. The clients that it drops are not among the victim's.
        seed: Draws the defence's noise.
    """
    subject, defense = remaining(subject, defense)
    if defense is None or (type(defense) is TrainingDefense and subject.is_trained_here):
        frozen = subject.frozen()
        return victim_of(frozen, subject.clients), list(frozen.notes)
    if only_hardens(defense):
        start = subject.for_choosing()[0] if subject.has_weights else None
        victim, notes = under_hardenings(subject, defense, start=start)
        return victim, [*(start.notes if start else subject.fresh().notes()), *notes]
    return trained_afresh(subject, defense, seed, subject.test_rows())


def under_hardenings(
    subject: Subject, defense: TrainingDefense, split: str = "test", start: Frozen | None = None
) -> tuple[Victim, list[str]]:
    """For a training against evasion, a clip, or both. They go on from a user's weights."""
    clip, training = split_off(defense, Clipping)
    first = training or clip
    assert isinstance(first, Hardening)
    victim = hardened(subject, first, split, start)
    if clip and training:
        victim = clipped(victim)
    return victim, _notes_on_hardenings(defense, goes_on=subject.has_weights)


def trained_afresh(
    subject: Subject, defense: TrainingDefense, seed: int, rows: Split
) -> tuple[Victim, list[str]]:
    """It has the weights of the training that listeners overhear, under the same `seed`."""
    model = subject.fresh()
    noise = noise_of(defense, model, subject.data, seed)
    frozen = subject.freeze(subject.trained([defense], noise=noise), rows)
    notes = [*model.notes(), *_notes_on_hardenings(defense, goes_on=False)]
    return victim_of(frozen, subject.data.clients), notes


def choosing_rows(subject: Subject, defense: TrainingDefense | None) -> Split:
    """Other rows than the test rows, in the form that the `defended` model takes."""
    subject, defense = remaining(subject, defense)
    goes_on = subject.has_weights and (defense is None or only_hardens(defense))
    return subject.for_choosing()[1] if goes_on else subject.held_out_rows()


def require_exportable(defense: TrainingDefense | None) -> None:
    """Refuse before the training a defence whose layers `load_model` could not rebuild."""
    for part in defense.parts if defense else ():
        if part.abstains:
            raise UserError(
                f"A model of {part.title} may abstain. Export it with study=backdoor instead."
            )
        may_add_layers = any(map(part.overrides, ("adapt", "deployed", "calibrated", "answers")))
        is_known = is_ours(type(part).__module__) or part.protects == "decisions"
        if may_add_layers and not is_known:
            raise UserError(
                f"{part.title} may add layers of its own, which an export cannot describe. Put "
                "them into your architecture, or leave export out."
            )


def origin_under(subject: Subject, defense: TrainingDefense | None) -> Recipe:
    """What an export says of the `defended` model."""
    parts = defense.parts if defense else ()
    origin = origin_of(subject)
    if in_training := [part.title for part in parts if not isinstance(part, Hardening)]:
        origin["trained_under"] = ", ".join(in_training)
    return origin


def _notes_on_hardenings(defense: TrainingDefense, goes_on: bool) -> list[str]:
    return [note_on(part, goes_on) for part in defense.parts if isinstance(part, Hardening)]
