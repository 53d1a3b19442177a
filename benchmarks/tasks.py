"""The paper's six tasks with its models: accuracy beside two references, and a short attack."""

from benchmarks.common import CREDIT, IMDB, WIDE, Row, record

TASKS = {
    "Credit": CREDIT,
    "Real-sim": "dataset=real_sim model=paper",
    "Real-sim, deep": "dataset=real_sim model=paper model.top=deep",
    "Real-sim, dropout": "dataset=real_sim model=paper model.top=dropout",
    "Caltech-7": "dataset=caltech7 model=paper",
    "IMDB": IMDB,
    "CIFAR-10": "dataset=cifar10 model=paper",
    "FashionMNIST": WIDE,
}
SHORT_RUN = "regression=true rounds=20 batch_size=16 threat.beta=0.15 threat.queries=100"
METRICS = ("clean_accuracy", "regression_accuracy", "majority_rate", "asr")


def run() -> list[Row]:
    rows = []
    for task, overrides in TASKS.items():
        result = record(f"{overrides} {SHORT_RUN}")
        rows.append(
            {"task": task}
            | {metric: round(result.metrics[metric], 4) for metric in METRICS}
            | {"data_checksum": result.data_checksum, "notes": " ".join(result.notes)}
        )
    return rows
