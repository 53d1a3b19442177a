"""Why `solve` could not separate some images' features."""

from vfl_repro.leakage.inversions.regression import rounds_for_full_rank
from vfl_repro.leakage.inversions.solve.window import MOVING, NOISY, Window, window_rounds


def findings(window: Window) -> list[str]:
    """A sentence for each condition that failed, once the window is closed."""
    state, setting = window.state, window.setting
    missing, found = int((~state["exact"].all(0)).sum()), []
    if state["seen"] == setting.epoch_rounds and min(len(window.layers), setting.batch_size) > 1:
        found.append("Too few rounds: one epoch does not show which parts make up one image.")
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
        return [*found, f"{cause}, so the features of {count} come from regression."]
    found.append(f"{cause}, so the features of {count} are only estimates.")
    needed = rounds_for_full_rank(setting) + setting.epoch_rounds
    if window.needs_regression and window.rounds < needed:
        found.append(f"Too few rounds to improve them by regression: it needs about {needed:,}.")
    return found
