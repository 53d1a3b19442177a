"""Membership inference on 2,000 of Credit's rows: an overfitted model, and under each fix.

The length of the training and the weight decay were chosen on the seed 100.
"""

from benchmarks.common import Row, record

TASK = (
    "study=inference secret=membership dataset=credit dataset.clients=2 dataset.samples=3334 "
    "model.epochs=100 model.select_on=last plots=false"
)
# Each defence with its pairs of references: the default of four, or one, which is cheaper.
CASES = (("none", 4), ("none", 1), ("early_stopping", 1), ("weight_decay", 1))
SEEDS = range(3)
METRICS = ("leak_tpr", "leak_tpr_low", "leak_tpr_high", "baseline_tpr", "leak_auc", "test_auc")


def run() -> list[Row]:
    return [measure(name, seed, pairs) for name, pairs in CASES for seed in SEEDS]


def measure(name: str, seed: int, pairs: int = 1) -> Row:
    seeds = f"seed={seed} model.seed={seed} dataset.split_seed={seed}"
    found = record(f"{TASK} defense={name} reference_pairs={pairs} {seeds}")
    metrics = {metric: found.metrics[metric] for metric in METRICS}
    metrics["loss_tpr"] = found.tables["attacks"].set_index("attack")["tpr"]["loss"]
    return {"defense": name, "pairs": pairs, "seed": seed} | {
        key: round(value, 4) for key, value in metrics.items()
    }
