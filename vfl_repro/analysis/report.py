"""Self-contained HTML pages: no script, and nothing to fetch."""

import base64
import io
from collections.abc import Sequence
from functools import cache

import jinja2
from PIL import Image

from vfl_repro.analysis.formatting import headline, show
from vfl_repro.analysis.pages import Section, audit, sections_of
from vfl_repro.analysis.style import png_bytes, styled
from vfl_repro.records.record import Record, config_text

TITLE_GROUPS = ("dataset", "model", "bandit", "attack", "federation", "inversion", "defense")


def run_report(record: Record, plots: bool = True) -> str:
    """The page of one run."""
    chosen = [
        f"{group}={record.choices[group]}" for group in TITLE_GROUPS if group in record.choices
    ]
    facts = {
        "date": record.date,
        "model checksum": record.details.get("model_checksum"),
        "data checksum": record.data_checksum,
        "device": record.device,
        **record.versions,
    }
    appendix = config_text(record.config) + "\n"
    appendix += "".join(f"# {name}: {value}\n" for name, value in facts.items() if value)
    subtitle = " ".join(chosen)
    if record.study == "audit":
        content = audit.content(record) | {"subtitle": subtitle, "appendix": appendix}
        return _template("pages/audit.html.j2").render(content)
    sections = [Section("Result", table=headline(record))]
    if plots:
        with styled():
            sections += sections_of(record)
    title = f"{record.study.capitalize()} run"
    return render(title, sections, record.notes, subtitle=subtitle, appendix=appendix)


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters["show"] = show
    return environment.get_template(name)


def render(
    title: str,
    sections: Sequence[Section],
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    subtitle: str = "",
    appendix: str = "",
) -> str:
    return _template("report.html.j2").render(
        title=title,
        subtitle=subtitle,
        sections=[(section, _picture(section)) for section in sections],
        notes=notes,
        warnings=warnings,
        appendix=appendix,
    )


def _picture(section: Section) -> str | None:
    if section.figure is not None:
        with styled():
            content = png_bytes(section.figure)
    elif section.image is not None:
        buffer = io.BytesIO()
        Image.fromarray(section.image).save(buffer, format="png")
        content = buffer.getvalue()
    else:
        return None
    return base64.b64encode(content).decode()
