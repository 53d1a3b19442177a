import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests import soak
from tests.examples import python_blocks
from vfl_repro import UserError, audit_leakage, read_record
from vfl_repro.leakage.defenses import HiddenIndices, Quantization
from vfl_repro.leakage.inversion import Inversion, Recovery
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.tableak import TabLeak

GUIDE = Path(__file__).parents[2] / "docs" / "leakage-tables.md"
RANDOM = np.random.default_rng(0)
ROWS, LABELS = RANDOM.normal(size=(200, 6)), np.arange(200) % 2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def normed(inputs, width=32):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU())


def audit(bottoms, top, features=(ROWS,), **more):
    settings = {"images": 12, "batch_size": 4, "inversion": Solve(240)} | more
    return audit_leakage(bottoms, top, list(features), LABELS, **settings)


@soak.only
def test_the_guide_s_model_gives_up_its_inputs():
    names = {}
    exec(python_blocks(GUIDE)[0], names)
    record = names["record"]
    assert record.metrics["exact_share"] == record.metrics["label_accuracy"] == 1
    assert record.metrics["baseline_cell_accuracy"] < 0.8
    assert list(record.tables["cells"]) == ["row", "kind", "debt", "children", "town", "spend"]
    found = record.tables["cells"].query("kind == 'recovered'")
    rows = record.tables["rows"]["dataset_index"]
    assert found["debt"].to_numpy() == pytest.approx(names["bank"]["debt"][rows], abs=1e-2)
    assert (found["town"] == "Ely").tolist() == names["shop"]["town_Ely"][rows].tolist()


class Spy(Inversion):
    def default_rounds(self, setting):
        return 3

    def observe(self, observation):
        self.seen = {name: one.clone() for name, one in self.model.state_dict().items()}
        self.sent = set(observation.gradients)

    def recovery(self):
        return Recovery(torch.zeros(self.setting.images, *self.setting.shape), True)


def test_the_given_weights_are_attacked_and_the_modules_stay_as_they_are():
    bottom, top, spy = normed(6), mlp(32, 8, 2).eval(), Spy()
    bottom(torch.randn(9, 6))
    top[2].requires_grad_(False)
    before, randomness = copy.deepcopy(bottom.state_dict()), torch.get_rng_state()
    audit([bottom], top, inversion=spy)
    # The running statistics among them: they would give away each batch's means.
    assert all(map(torch.equal, spy.seen.values(), before.values()))
    assert len(spy.sent) == 6

    audit([bottom], top, inversion=spy, learning_rate=0.1)
    assert not all(map(torch.equal, spy.seen.values(), before.values()))
    assert all(map(torch.equal, bottom.state_dict().values(), before.values()))
    assert (bottom.training, top.training, bottom[2].track_running_stats) == (True, False, True)
    assert [one.grad for one in bottom.parameters()] == [None] * 4
    assert torch.get_rng_state().equal(randomness)


def test_the_side_knowledge_holds_no_private_cell():
    spy = Spy()
    cells = audit([normed(6)], nn.Linear(32, 2), inversion=spy).tables["cells"]
    layout, known = spy.setting.layout, spy.setting.knowledge.marginals
    known = (layout.low + layout.span * known).flatten(0, 2).numpy()
    private = cells.query("kind == 'true'").iloc[:, 2:].to_numpy()
    assert np.abs(known[:, None] - private).min() > 1e-6
    assert np.abs(known[:, None] - ROWS).sum(2).min() > 0.1


def test_a_model_with_no_usable_layer_gets_a_note_and_no_score(tmp_path):
    pooled = [nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 1), nn.AdaptiveAvgPool1d(1)]
    audit([nn.Sequential(*pooled)], nn.Identity(), inversion=Solve(24), output_dir=tmp_path)
    record = read_record(tmp_path)
    assert record.metrics["cell_accuracy"] is record.metrics["exact_share"] is None
    assert record.tables["parties"]["cell_accuracy"].isna().all()
    assert not record.details["conclusive"]
    assert "no nn.Linear" in record.notes[1]
    assert "Not measured" in (tmp_path / "report.html").read_text()


def test_a_model_without_biases_shows_its_rows_lengths():
    bottom = nn.Sequential(nn.Linear(6, 16, bias=False), nn.ReLU())
    record = audit([bottom], nn.Linear(16, 2, bias=False))
    assert record.metrics["cell_accuracy"] > 0.85


class LookUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rest = nn.Embedding(4, 3), nn.Linear(9, 8)

    def forward(self, codes, numbers):
        return self.rest(torch.cat([self.table(codes), numbers], 1)).tanh()


def test_codes_of_an_embedding_table_come_back():
    record = audit([LookUp()], nn.Linear(8, 2), [(np.arange(200) % 4, ROWS)])
    assert record.metrics["exact_share"] == 1


def test_strips_of_unequal_widths_come_back_through_batch_norm():
    images = RANDOM.integers(0, 256, (200, 1, 8, 10)) / 255
    strips = images[..., :4], images[..., 4:]
    record = audit([normed(32), normed(48)], mlp(64, 32, 2), strips, images=16)
    assert record.metrics["anchored_psnr"] > 30
    assert record.metrics["psnr"] > record.metrics["baseline_psnr"] + 6
    assert record.images["first"].shape[2] == 3


def test_hidden_indices_do_not_stop_it():
    bottom = nn.Sequential(nn.Linear(6, 96), nn.ReLU())
    record = audit([bottom], mlp(96, 64, 2), defense=HiddenIndices())
    assert record.metrics["cell_accuracy"] > 0.95
    assert not record.details["ordered"]


@soak.only
def test_distorted_gradients_are_matched_and_the_score_is_a_lower_bound():
    record = audit([mlp(6, 32, 8)], nn.Linear(8, 2), defense=Quantization(5))
    assert record.metrics["cell_accuracy"] > 0.9
    assert "lower bound" in " ".join(record.details["findings"])


def test_the_peer_recovers_small_batches(monkeypatch):
    monkeypatch.setattr(TabLeak.__init__, "__defaults__", (80, 3, 0.2, True))
    record = audit([mlp(6, 32, 8)], nn.Linear(8, 2), images=4, batch_size=2, peer=True)
    assert record.metrics["peer_cell_accuracy"] > 0.8 > record.metrics["baseline_cell_accuracy"]


def test_sparse_features_are_refused():
    from scipy import sparse

    with pytest.raises(UserError, match="sparse"):
        audit([nn.Linear(6, 4)], nn.Linear(4, 2), [sparse.csr_matrix(ROWS)])
