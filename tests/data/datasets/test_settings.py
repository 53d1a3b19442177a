import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from vfl_repro import data
from vfl_repro.errors import UserError

FILES = sorted((Path(__file__).parents[3] / "conf/dataset").glob("*.yaml"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_yaml_file_has_its_class_s_keys_and_defaults(file):
    keys = yaml.safe_load(file.read_text(encoding="utf-8"))
    dataset = getattr(data, keys.pop("_target_").removeprefix("vfl_repro.data."))
    for key in ("batch_size", "warmup", "task"):
        del keys[key]
    plain = {key: () if value == [] else value for key, value in keys.items()}
    defaults = {f.name: f.default for f in fields(dataset)}
    assert plain.keys() == defaults.keys() - {"device"}  # which the run passes
    # The class keeps the encoder that it was released with.
    follows_messages = {"path"} if dataset is data.Recorded else set()
    differing = {key for key in plain if plain[key] != defaults[key]}
    assert differing <= {"root", "encoder", *follows_messages}
    given = {key: "absent" for key in ("path", "label", "id") if key in keys}
    given |= {"files": {"a": "absent", "b": "absent"}} if "files" in keys else {}
    assert isinstance(dataset(**given), data.Dataset)  # and so the constructor read no file


@pytest.mark.parametrize(
    ("dataset", "keys", "message"),
    [
        (data.Digits, {"clients": 0}, "dataset.clients=0"),
        (data.Digits, {"layout": "colums"}, "Did you mean 'columns'"),
        (data.Digits, {"split_seed": -1}, "dataset.split_seed"),
        (data.Credit, {"samples": 0.5}, "dataset.samples"),
        (data.Cifar10, {"path": ["a", "b"]}, "not a path"),
        (data.Libsvm, {}, "dataset.path=PATH"),
        (data.Libsvm, {"path": "a", "scale": "no"}, "true or false"),
        (data.Table, {"path": "a"}, "dataset.label=COLUMN"),
        (data.Imdb, {"encoder": None}, "dataset.encoder"),
    ],
)
def test_a_bad_setting_is_refused_at_once(dataset, keys, message):
    with pytest.raises(UserError, match=message):
        dataset(**keys)


def test_a_wrong_path_is_never_replaced_by_a_download(write, tmp_path):
    write("x", "credit.csv")
    with pytest.raises(UserError, match=r"does not exist.*Did you mean 'credit.csv'"):
        data.Credit(path=tmp_path / "credt.csv").load()
    with pytest.raises(UserError, match="is not a file"):
        data.Credit(path=tmp_path).load()
    with pytest.raises(UserError, match=r"data_root=.*does not exist"):
        data.Credit(root=tmp_path / "absent").load()


def test_importing_the_datasets_loads_no_heavy_library():
    code = "import sys; from vfl_repro.data import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"torch", "transformers", "pandas", "sklearn", "h5py", "pooch"}
    assert not heavy & set(loaded.stdout.split())
