import pytest
import torch

from tests import soak
from vfl_repro.leakage.cafe import Cafe
from vfl_repro.leakage.defenses import Pruning, Quantization
from vfl_repro.leakage.layouts import Horizontal
from vfl_repro.leakage.single_batch import Dlg
from vfl_repro.leakage.solve.method import Solve
from vfl_repro.leakage.trial import Trial
from vfl_repro.models.cafe import Cafe as CafeModel
from vfl_repro.support.checkpoint import Checkpoint


class Killed(Exception):
    pass


class Fatal(Checkpoint):
    """Saves after its n-th piece of work, and then the run is killed."""

    def __init__(self, path, pieces):
        super().__init__(path, seconds_between=0)
        self.pieces = pieces

    def save(self, groups):
        self.pieces -= 1
        if self.pieces == 0:
            super().save(groups)
            raise Killed


@pytest.mark.parametrize(
    ("make", "pieces"),
    [(Cafe, 13), (lambda: Solve(60), 5), (lambda: Solve(60), 17), (lambda: Dlg(3, 1), 1)],
    ids=["cafe", "solve while watching", "solve while inverting", "dlg"],
)
def test_a_killed_run_ends_as_an_unbroken_one(workers, tmp_path, make, pieces):
    def trial(checkpoint=None):
        side = workers(Horizontal(1), 4, 2, learning_rate=1e-5, optimizer="adam")
        return Trial(side, make(), 16, checkpoint)

    with pytest.raises(Killed):
        trial(Fatal(tmp_path / "state", pieces)).run()
    whole = trial()
    resumed = trial(Checkpoint(tmp_path / "state"))
    played = []
    respond = resumed.workers.respond
    resumed.workers.respond = lambda number, names: played.append(number) or respond(number, names)
    assert torch.equal(resumed.run().images, whole.run().images)
    assert resumed.round_table().equals(whole.round_table())
    assert played == list(range(pieces, len(whole.losses)))


@pytest.mark.parametrize(
    ("defense", "pieces"),
    [(Pruning(0.5), 23), (None, 33), *soak.also((Quantization(), 23), (None, 20))],
)
def test_a_solve_that_watches_for_long_resumes_too(workers, tmp_path, defense, pieces):
    def trial(checkpoint=None):
        side = workers(Horizontal(1), 4, 2, model=CafeModel((16, 8), (16,), (16,)), defense=defense)
        return Trial(side, Solve(36), 30, checkpoint)

    with pytest.raises(Killed):
        trial(Fatal(tmp_path / "state", pieces)).run()
    assert torch.equal(trial(Checkpoint(tmp_path / "state")).run().images, trial().run().images)


def test_a_damaged_checkpoint_starts_the_run_again(workers, tmp_path):
    (tmp_path / "state").write_bytes(b"half a file")
    trial = Trial(workers(), Cafe(), 2, Checkpoint(tmp_path / "state"))
    unbroken = Trial(workers(), Cafe(), 2)
    assert torch.equal(trial.run().images, unbroken.run().images)
    assert trial.round_table()["round"].tolist() == [1, 2]
