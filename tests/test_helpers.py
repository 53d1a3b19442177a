"""The shortcuts that the other tests take."""

import pytest
from hydra.errors import ConfigCompositionException

from tests import composing, soak
from vfl_repro.studies.configs import compose


@pytest.mark.parametrize(
    "job",
    [
        "seed=3 protocol=authors bandit=ets bandit.warmup=${seed} +note=[1] threat={beta:2}",
        "defense.width=4 study=backdoor defense=separate_vote model={epochs:2} ~plots",
    ],
)
def test_the_quick_way_to_compose_gives_the_same_config(job):
    assert composing.compose(job.split()) == compose(job.split())


def test_the_quick_way_to_compose_refuses_an_unknown_key_and_keeps_no_value():
    with pytest.raises(ConfigCompositionException):
        composing.compose(["logger=none", "seed=7", "sede=1"])
    assert composing.compose(["logger=none"])[0]["seed"] == 0


def test_crossed_cases_have_every_choice():
    letters, numbers = zip(*soak.crossed("abc", [1, 2]), strict=True)
    assert set(letters) == set("abc")
    assert set(numbers) == {1, 2}
