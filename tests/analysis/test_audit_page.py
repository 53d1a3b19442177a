"""What the page of an audit tells a risk committee, and the terminal too."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.analysis.audits import COMMAND, PARTIES, STEPS, large_audit
from vfl_repro.analysis.pages.audit import Changes, spoken
from vfl_repro.analysis.pages.audit_summary import Summary
from vfl_repro.analysis.report import run_report
from vfl_repro.records.record import read_record

ROOT = Path(__file__).parents[2]
STORED = [*sorted(ROOT.glob("outputs/reference/audit_*")), ROOT / "tests/release/279bccc/audit"]


def sheet_and_details(record):
    """As a reader sees them, without the markup."""
    body = run_report(record).partition("<body>")[2]
    parts = body.split('<section id="details">')
    return [" ".join(html.unescape(re.sub(r"<[^>]+>", " ", part)).split()) for part in parts]


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text) is not None


def change(record, table, finding, **cells):
    rows = record.tables[table]
    record.tables[table] = rows = rows.astype(dict.fromkeys(cells, object))
    rows.loc[rows["id"] == finding, list(cells)] = list(cells.values())


def test_findings_are_grouped_by_whose_risk_they_are_and_ranked_by_harm():
    for part in sheet_and_details(large_audit()):
        assert in_order(
            part,
            "Risks to us, from partners",
            "Any one party sending anything",
            "Reading the labels",
            "Any one party lying about data",
            "Any one party nudging by 10%",
            "Risks to partners, from our server",
            "Rebuilding a party's data",
            "Only if weights' gradients are shared. Recovering training rows",
            "Risks to the people in the data",
            "Telling who was in the training set",
        )


def test_the_sheet_names_its_run_the_rare_class_and_the_source_of_its_leaks():
    sheet, _ = sheet_and_details(large_audit())
    assert in_order(sheet, "2026-12-31", "Model 0123456789ab", "Data fedcba987654")
    assert in_order(sheet, "catches 55% of the “default” cases", "hide 100%", "turn 45%")
    assert "profile 0.002 (−0.011 to 0.015) 100% / 45%" in sheet
    assert "a recording of the real training: reading the labels." in sheet
    assert "retraining, not the real training: rebuilding a party's data." in sheet


@pytest.mark.parametrize("seed", range(5))
def test_the_top_and_the_findings_name_the_same_parties(seed):
    record = large_audit()
    cells = record.tables["exposure"]
    flips = cells["check"] == "evasion"
    hidden = np.random.default_rng(seed).permutation(flips.sum()) / flips.sum()
    cells.loc[flips, ["hidden", "hidden_high"]] = hidden[:, None].repeat(2, axis=1)
    sheet, details = sheet_and_details(record)
    who = re.search(r"Decisions are most exposed to .*?\)\.", sheet)[0]
    for threat, own in cells[flips].groupby("threat"):
        worst = own["who"][own["hidden"].idxmax()]
        assert re.search(rf"“{worst}” \([^)]*{threat}", who)
        finding = details.partition(f"Any one party {threat}")[2]
        assert re.search(r"most exposed to (.*?) \.", finding)[1] == worst
    assert who in spoken(record)


def test_the_page_and_the_terminal_tell_the_one_plan():
    record = large_audit()
    for told in (sheet_and_details(record)[0], " ".join(spoken(record))):
        assert in_order(
            told, "Do without “recent payments” and “earlier payments”", *STEPS, COMMAND
        )
        assert "AUC goes from 0.781 to 0.769 (a change of −0.020 to −0.004)" in told
        assert "Recall of “default” goes from 55% to 52%" in told
        assert "Dropping all partners would give AUC 0.622 and recall 21%" in told


def test_what_the_second_audit_did_not_clear_stays_open():
    record = large_audit(PARTIES[:3])  # of which the plan drops two
    after = record.tables["plan_findings"]
    after["status"] = "not broken"
    record.tables["plan_findings"] = after[~after["id"].str.endswith(("2", "labels"))]
    change(record, "findings", "features", status="not broken")
    change(record, "plan_findings", "features", status="broken")
    still_open = "Broken: rebuilding a party's data. Not tested: reading the labels."
    assert Summary(record).plan.still_open == still_open
    assert sheet_and_details(record)[0].count("No longer possible") == 3


def test_a_drop_does_not_pass_for_a_fix_against_the_partners_that_stay():
    record = large_audit()
    tried = {"id": "any 2", "fix": ["weak", "strong"], "gain": [0.1, 0.7], "cost": 0.1}
    notes = ["It gains too little.", "It costs too much."]
    record.tables["fixes"] = pd.DataFrame(tried | {"chosen": False, "note": notes})
    change(record, "findings", "any 1", advice="Train without them")
    sheet, details = sheet_and_details(record)
    assert "No fix for flipped decisions fits, not even strong. It costs too much." in sheet
    assert "No plan was found that stops this" in sheet
    assert details.count("No step holds back the partners that stay.") == 1
    assert "The step against it: Train without them" not in details

    record.tables["fixes"].loc[0, "chosen"] = True
    change(record, "plan_findings", "any 1", status="not broken")
    sheet, details = sheet_and_details(record)
    assert "No fix for flipped" not in sheet
    assert "No plan was found" not in sheet
    assert "The step against it: Train without them" in details


def test_a_plan_without_partners_leaves_only_the_risks_to_people():
    summary = Summary(large_audit(PARTIES[:2]))
    assert "Train without them" not in summary.plan.steps
    assert summary.plan.after(summary.risks[0])["status"] == "broken"  # a break is never hidden

    record = large_audit(PARTIES[:2])
    record.tables["plan_findings"]["status"] = "not tested"
    assert Summary(record).counts.endswith("With the plan: 1 not tested, 10 no longer possible.")


def test_without_a_plan_the_sheet_says_so_and_why():
    record = large_audit()
    record.details["plan"] |= {"reason": "Each change gives up the rare class.", "after": None}
    sheet, details = sheet_and_details(record)
    assert "There is no plan Each change gives up the rare class. Dropping all partners" in sheet
    assert "With the plan" not in sheet + details


def test_a_figure_that_may_be_far_worse_is_marked():
    record = large_audit()
    change(record, "findings", "any 1", hidden=0.05, hidden_high=1.0)
    assert "hides 5%*, false alarms 45% " in sheet_and_details(record)[0]


def test_names_stay_text():
    page = run_report(large_audit(["<i>bank", "<i>shop", "<i>post"]))
    assert "&lt;i&gt;bank" in page
    assert not re.search("<i>(bank|shop|post)", page)


def test_decisions_at_other_thresholds_are_not_compared():
    other = large_audit()
    other.details["decision"]["threshold"] = 0.5
    changes = Changes(large_audit(), other).numbers().set_index("id")["change"]
    assert (changes["any 1"], changes["labels"]) == ("not comparable", "no clear change")


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_audit_shows_every_finding(folder):
    record = read_record(folder)
    sheet, details = sheet_and_details(record)
    assert all(assumption in details for assumption in record.tables["findings"]["assumption"])
    assert not re.search(r"\bnan\b", sheet + details)
    assert spoken(record)[1] in sheet
