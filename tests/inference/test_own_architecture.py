import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_model
from scipy import sparse
from torch import nn

from tests.examples import python_blocks
from vfl_repro import UserError, audit_inference, read_record
from vfl_repro.evasion import LabelOnly
from vfl_repro.federation.own.architecture import redraw
from vfl_repro.inference import Clusters, Decoder, Direction, Inversion, LabelDP, UnSplit
from vfl_repro.support.runtime import seeded

GUIDE = Path(__file__).parents[2] / "docs/inference.md"
RANDOM = np.random.default_rng(0)
SHARES = [RANDOM.normal(size=(600, 3)) for _ in range(2)]
LABELS = (SHARES[1][:, 0] > 0.6).astype(int)
QUICK = {
    "epochs": 3,
    "batch_size": 32,
    "learning_rate": 0.05,
    "attacks": {"direction": Direction()},
}


def bottoms():
    return [nn.Linear(3, 4), nn.Linear(3, 4)]


class TakesAList(nn.Linear):
    def forward(self, embeddings):
        return {"logits": super().forward(torch.cat(list(embeddings), dim=1))}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(5, 8), nn.Linear(3, 8)

    def forward(self, numbers, codes):
        return self.table(codes[:, 0]) + self.linear(numbers)


@pytest.mark.parametrize(
    ("top", "outputs"),
    [
        (nn.Linear(8, 1), "logits"),
        (nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()), "probabilities"),
        (nn.Sequential(nn.Linear(8, 2), nn.Softmax(1)), "logits"),
        (TakesAList(8, 2).double(), "logits"),
    ],
)
def test_each_form_of_top_trains_and_stays_as_it_was(top, outputs):
    before = copy.deepcopy(top.state_dict())
    with torch.no_grad():
        record = audit_inference(bottoms(), top, SHARES, 2 * LABELS - 1, outputs=outputs, **QUICK)
    assert min(record.metrics["leak_auc"], record.metrics["test_auc"]) > 0.95
    torch.testing.assert_close(top.state_dict(), before, rtol=0, atol=0)


def test_named_clients_with_frames_and_several_inputs(tmp_path):
    numbers = pd.DataFrame(SHARES[0], columns=["pay", "age", "debt"])
    codes = pd.DataFrame({"town": RANDOM.integers(5, size=600)})
    record = audit_inference(
        {"shop": nn.Linear(3, 4), "bank": Mixed()},
        nn.Linear(12, 2),
        {"bank": {"numbers": numbers, "codes": codes}, "shop": SHARES[1]},
        LABELS,
        secret="features",
        party="bank",
        attacks={"decoder": Decoder(0), "inversion": Inversion(5), "unsplit": UnSplit(1, 1)},
        epochs=1,
        output_dir=tmp_path,
    )
    columns = read_record(tmp_path).tables["columns"]
    assert columns["column"].tolist() == ["pay", "age", "debt", "town"]
    assert record.metrics["leak_r2"] > 0.95
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("secret", ["labels", "features"])
def test_sparse_features_and_a_bottom_without_weights(secret):
    shares = [sparse.csr_matrix(share.astype(np.float32)) for share in SHARES]
    attacks = {"inversion": Inversion(1)} if secret == "features" else None
    options = QUICK | {"secret": secret, "attacks": attacks}
    metrics = audit_inference(
        [nn.Identity()] * 2, nn.Linear(6, 2), shares, LABELS, **options
    ).metrics
    assert metrics["leak_auc" if secret == "labels" else "leak_r2"] > 0.95


def test_weights_that_may_know_the_labels_are_drawn_afresh_or_void_epsilon():
    def audit(given):
        return audit_inference(given, nn.Linear(8, 2), SHARES, LABELS, defense=LabelDP(), **QUICK)

    first, second = audit(bottoms()), audit(bottoms())
    assert first.rounds.equals(second.rounds)
    assert first.metrics["epsilon"] == 1
    frozen = audit([nn.Linear(3, 4).requires_grad_(False), nn.Linear(3, 4)])
    assert frozen.metrics["epsilon"] is None
    assert any("'weight'" in note for note in frozen.notes)


def test_redraw_names_what_no_reset_reaches():
    model = nn.Sequential(nn.Linear(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    before = copy.deepcopy(model.state_dict())
    with seeded(1):
        kept = redraw(model)
    assert {name for name, value in model.state_dict().items() if value.equal(before[name])} == {
        *kept
    }
    assert len(kept) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": lambda joined: joined}, "needs a torch module"),
        ({"defense": LabelOnly()}, "belongs to another study"),
        ({"attacks": {"mine": Decoder()}}, "is no LabelAttack"),
        ({"features": SHARES[:1]}, "2 bottom models, 1 feature"),
        ({"party": "bank"}, "no party=bank"),
        ({"top": nn.Linear(7, 2)}, "top model failed"),
        ({"bottoms": [nn.Identity()] * 2, "top": nn.Linear(6, 2).requires_grad_(False)}, "frozen"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, message):
    given = {"bottoms": bottoms(), "top": nn.Linear(8, 2), "features": SHARES, "labels": LABELS}
    with pytest.raises(UserError, match=message):
        audit_inference(**given | {"attacks": {"clusters": Clusters()}} | changes)


def test_the_command_trains_a_users_network_with_their_attack_and_defence(
    run, plug_in, tmp_path, monkeypatch
):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 200)
    plug_in(
        mine="""
        from torch import nn

        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                bottoms = [nn.Sequential(nn.Flatten(), nn.Linear(32, 10)) for _ in range(2)]
                self.bottoms, self.top = nn.ModuleList(bottoms), nn.Linear(20, 10)
        """,
        extra=python_blocks(GUIDE)[1],
    )
    from mine import Network

    save_model(Network(), tmp_path / "weights")
    common = "study=inference", "dataset.clients=2", "dataset.samples=600", "plots=false"
    common += "model.network._target_=mine.Network", "label_attack=[clusters]"
    own = run(*common, "model=own", f"model.weights={tmp_path / 'weights'}")
    assert own.metrics["clean_accuracy"] > 0.8
    assert own.metrics["leak_accuracy"] > 0.9
    mine = "+label_attack.last._target_=extra.LastEpoch", "+defense._target_=extra.SignsOnly"
    record = run(*common, "model=architecture", "model.epochs=2", *mine)
    assert record.tables["attacks"]["attack"].tolist() == ["clusters", "axes", "last"]
    assert record.identity.keys() >= {"label_attack", "defense", "model"}


def test_the_guides_example(capsys):
    exec(python_blocks(GUIDE)[0], {})
    leak, baseline = map(float, capsys.readouterr().out.split())
    assert leak > baseline + 0.1
