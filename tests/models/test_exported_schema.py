"""An export of a table's model works on next month's file."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from vfl_repro import UserError, load_model, read_record
from vfl_repro.data import Table

BRIEF = ["rounds=1", "pool=4", "threat.queries=22", "threat.corrupt=1", "plots=false"]


@pytest.fixture
def exported(run, tmp_path):
    """The table, the run's settings, and its record."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"income": rng.normal(40_000, 9_000, 300).round(), "visits": 0})
    frame["visits"] = rng.poisson(4, 300)
    frame["town"] = rng.choice(["north", "south"], 300)
    frame["y"] = np.where(
        frame["income"] + 9_000 * (frame["town"] == "north") > 45_000, "3.1", "3.10"
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    table = ["dataset=table", f"dataset.path='{tmp_path}/t.csv'", "dataset.label=y", *BRIEF]
    training = ["dataset.clients=2", "model.epochs=30", "model.learning_rate=0.01", "export=true"]
    return frame, table, run(*table, *training, folder=tmp_path / "model")


def test_rows_as_they_are_in_the_file_get_class_names(exported, tmp_path):
    frame, _, record = exported
    model = load_model(tmp_path / "model")
    predicted = model.predict(frame.drop(columns="y").iloc[:, ::-1])
    assert (predicted == frame["y"]).mean() > 0.9
    by_party = dict.fromkeys(record.details["client_names"], frame.head(1))
    assert model.predict(by_party).tolist() == predicted[:1].tolist()
    in_order = [frame[[column.name for column in held]] for held in model.schema.parties.values()]
    assert model.predict(in_order).tolist() == predicted.tolist()
    for unreadable in (frame.iloc[0], frame.to_numpy(), [frame], [frame.to_numpy()] * 2):
        with pytest.raises(UserError, match="a dict with one for each party"):
            model.predict(unreadable)

    test = Table(path=tmp_path / "t.csv", schema=tmp_path / "model/schema.yaml").load().test
    numbers = model.predict([torch.from_numpy(share) for share in test.features])
    assert (numbers.numpy() == test.labels).mean() == record.metrics["clean_accuracy"]
    assert read_record(tmp_path / "model").details["schema"] == model.schema.to_data()


def test_what_is_unlike_training_is_reported_and_a_missing_column_refused(exported, run, tmp_path):
    frame, table, _ = exported
    model = load_model(tmp_path / "model")
    with pytest.warns(UserWarning, match="300 of 300 cells of 'town' have a category"):
        model.predict(frame.assign(town="east"))
    with pytest.raises(UserError, match="visits"):
        model.predict(frame.drop(columns="visits"))
    own = "model=own", f"model.weights='{tmp_path}/model'"
    frame.drop(columns="visits").to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UserError, match="visits"):
        run(*table, *own)
    with pytest.raises(UserError, match="trained on a table"):
        run(*own)


def test_a_folder_that_lacks_a_class_is_refused(run, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("ant", "bee", "cat"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number, pixels in enumerate(rng.integers(0, 256, (20, 8, 8), np.uint8)):
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.png")
    photos = ["dataset=image_folder", f"dataset.path='{tmp_path}/photos'", *BRIEF]
    run(*photos, "model.epochs=1", "export=true", folder=tmp_path / "model")
    shutil.rmtree(tmp_path / "photos/ant")
    with pytest.raises(UserError, match="trained on the classes 'ant', 'bee', 'cat'"):
        run(*photos, "model=own", f"model.weights='{tmp_path}/model'")
