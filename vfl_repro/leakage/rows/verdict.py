"""Keeping a failed attack from reading as safety."""

from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.records.record import Record

RECOGNISABLE_DB = 20
SCORES = (
    *("cell_accuracy", "anchored_cell_accuracy", "row_accuracy", "exact_share"),
    *("psnr", "anchored_psnr", "psnr_min", "psnr_paper", "ssim"),
)


def withhold(record: Record, defense: GradientDefense) -> list[str]:
    """Take out low scores that only show that `solve` failed, and return the note that says so.

    A baseline's failure is the measurement, and so is one against a defence, if the attack applies.
    """
    metrics = record.metrics
    defended = defense.changes_gradients or defense.hides_indices
    measures = "usable_layers" not in metrics or (defended and metrics["usable_layers"] > 0)
    score = "psnr" if "psnr" in metrics else "cell_accuracy"
    bar = RECOGNISABLE_DB if score == "psnr" else (1 + metrics["baseline_cell_accuracy"]) / 2
    low = max(metrics[score], metrics.get(f"anchored_{score}", 0)) < bar
    if measures:
        return ["A low score shows that this attack failed, and is no sign of safety."] * bool(low)
    if (low or not metrics["explained"]) and (parties := record.tables.get("parties")) is not None:
        found = parties["cell_accuracy"]
        parties["cell_accuracy"] = found.where(found >= (1 + parties["baseline_cell_accuracy"]) / 2)
    if not low:
        return []
    reached = (
        f"{metrics[score]:.1f} dB" if score == "psnr" else f"{metrics[score]:.0%} of the cells"
    )
    metrics |= {name: None for name in SCORES if name in metrics}
    record.details["conclusive"] = False
    return [
        f"Not measured: the attack failed on this model and reached only {reached}. That is no "
        "sign of safety, so no score is given."
    ]
