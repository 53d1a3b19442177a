"""The report of a simulation."""

from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.pages.bandit_plots import COMPETITIVE, REGRET, arms_played, round_curves
from vfl_repro.records.record import Record

HEADLINE = {"regret": "Cumulative regret", "final_mean": "Mean of the arms in the last tenth"}
COMPARED = tuple(HEADLINE)
CURVES = (REGRET, COMPETITIVE)


def sections(record: Record) -> list[Section]:
    return [*round_curves(record.rounds), arms_played(record.rounds)]
