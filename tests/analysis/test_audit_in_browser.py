"""The page of a large audit in a real browser: on a phone, on a desk, and on paper."""

import json
import re
import shutil
import subprocess
from html import escape

import pytest

from tests.analysis.audits import large_audit
from vfl_repro.analysis.report import run_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt install chromium")

# The page allows no script, and a headless window is never as narrow as a phone. So another page
# holds it in frames, and measures those.
MEASURE = """<script>onload = () => {
  const widths = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    const parts = [page.documentElement, ...page.querySelectorAll("#summary, #summary .scroll")];
    return Math.max(...parts.map(part => part.scrollWidth - part.clientWidth));
  });
  document.body.textContent = JSON.stringify(widths);
}</script>"""


def browse(folder, page, option):
    (folder / "page.html").write_text(page, encoding="utf-8")
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
    command = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", *quiet, option]
    command += [f"--user-data-dir={folder / 'profile'}", (folder / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def test_nothing_spills_sideways_on_a_phone_or_a_desk(tmp_path):
    long_names = large_audit(["x" * 70, "<b>a shop</b>", "bank"])
    frames = [
        f'<iframe width="{width}" srcdoc="{escape(run_report(record))}"></iframe>'
        for record, width in ((large_audit(), 360), (large_audit(), 1400), (long_names, 360))
    ]
    shown = browse(tmp_path, '<meta charset="utf-8">' + MEASURE + "".join(frames), "--dump-dom")
    assert json.loads(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1]) == [0] * 3


def test_the_summary_of_seven_parties_prints_on_one_sheet(tmp_path):
    # As narrow as A4 and as short as Letter, so that it fits either.
    only_summary = "@page { size: 210mm 11in; } #details { display: none; } </style>"
    page = run_report(large_audit()).replace("</style>", only_summary)
    browse(tmp_path, page, f"--print-to-pdf={tmp_path / 'page.pdf'}")
    assert len(re.findall(rb"/Type\s*/Page\b", (tmp_path / "page.pdf").read_bytes())) == 1
