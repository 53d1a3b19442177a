"""Why `solve` could not separate some images' features."""

from vfl_repro.leakage.inversions.regression import rounds_for_full_rank
from vfl_repro.leakage.inversions.solve.patience.estimate import PatientFeatures
from vfl_repro.leakage.inversions.solve.window import MOVING, NOISY, Window, window_rounds

PATIENT_RANKS = 2  # times the rounds that first determine V


def findings(window: Window, patient: PatientFeatures, seen: int) -> list[str]:
    """A sentence for each condition that failed, once the window is closed."""
    state, setting = window.state, window.setting
    missing, found = int((~state["exact"].all(0)).sum()), []
    if "unjoined" in state and setting.batch_size > 1:
        if state["seen"] == setting.epoch_rounds:
            found.append("Too few rounds: one epoch does not show which parts make up one image.")
        elif state["drift"] >= MOVING:
            found.append(
                "The parts were joined into images by a guess. A low score may hide true parts in "
                "the wrong images: look at the pictures."
            )
    if not missing:
        return found
    count = f"{missing:,} of {setting.images:,} images"
    if state["noise"] > NOISY:
        cause = "The gradients are noisy or distorted"
    elif state["narrowest"] < setting.batch_size:
        cause = (
            f"A batch is ill-conditioned: its gradient has rank {int(state['narrowest'])}, not "
            f"{setting.batch_size}, from too few active units or from identical parts"
        )
    elif "hidden" in state:
        cause = "The indices are hidden"
    elif window.rounds < window_rounds(setting):
        cause = f"Too few rounds ({window.rounds:,} of {window_rounds(setting):,})"
    elif state["drift"] >= MOVING:
        cause = f"The model moved by {float(state['drift']):.2%} between the rounds compared"
    else:
        cause = "A batch is ill-conditioned: its images' features are too few or too alike"
    if state["filled"]:
        found.append(f"{cause}, so the features of {count} come from regression.")
        return found + (_impatience(window, patient, seen) if state["noise"] > NOISY else [])
    found.append(f"{cause}, so the features of {count} are only estimates.")
    if window.needs_regression:
        needed = PATIENT_RANKS * rounds_for_full_rank(setting)
        if window.rounds < needed:
            found.append(
                f"Too few rounds to improve them by regression: it needs about {needed:,}."
            )
    elif state["noise"] > NOISY:
        found.append(
            "Only known indices, and batches that differ, let this attack average the distortion "
            "away. A low score is no proof of safety."
        )
    return found


def _impatience(window: Window, patient: PatientFeatures, seen: int) -> list[str]:
    """What a stronger attacker would still gain."""
    found = []
    if "unmodelled" in patient.state:
        found.append(
            "There are too many images to model this defence entry by entry, so it was taken for "
            "noise, which overstates its protection. Use fewer images."
        )
    if window.state["drift"] >= MOVING:
        found.append(
            "The regression assumes a model that stands still, and this one moved. Use "
            "learning_rate=0 to see what the defence alone is worth."
        )
    if "complete" not in patient.state:
        found.append(
            f"The score is that of {seen:,} rounds. A server that watches for longer recovers more."
        )
    return found
