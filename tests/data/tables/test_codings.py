import numpy as np
import pandas as pd
import pytest

from vfl_repro.data import Table


@pytest.mark.parametrize("scale", [True, False])
def test_a_client_s_features_lead_back_to_the_file_s_cells(tmp_path, scale):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "income": generator.integers(0, 500_000, 80),
            "rate": generator.normal(3, 0.1, 80),
            "job": generator.choice(["cook", "nurse", ""], 80),
            "y": np.arange(80) % 2,
        }
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    data = Table(path=tmp_path / "t.csv", label="y", clients=1, scale=scale, samples=60).load()
    cells = data.clients[0].cells(data.test.features[0])
    rows = table.set_index("income").loc[cells["income"]]
    assert cells["job"].tolist() == rows["job"].tolist()
    assert cells["rate"] == pytest.approx(rows["rate"].to_numpy(), rel=1e-6)
