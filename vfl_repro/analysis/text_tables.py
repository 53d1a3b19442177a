"""Tables as Markdown and LaTeX, with every cell kept as text."""

import re
import unicodedata
from collections.abc import Collection

import pandas as pd

GREEK = "αβγδεζηθικμνξπρστυφχψω"
LATEX_WORDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "λ": r"$\lambda$",
    "−": "$-$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "∞": r"$\infty$",
    "²": "$^2$",
}
LATEX_WORDS |= {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
LATEX_WORDS |= {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in GREEK}


class Bold(str):
    """A cell that is set in bold."""


def _one_line(value: object) -> str:
    printable = "".join(character if character.isprintable() else " " for character in str(value))
    return " ".join(printable.split())


def markdown_text(value: object) -> str:
    markup = r"([\\`*|~$]|<(?! )|&(?=#?\w+;)|\](?=[(\[])|(?<!\w)_|_(?!\w))"
    text = re.sub(markup, r"\\\1", _one_line(value))
    return f"**{text}**" if isinstance(value, Bold) else text


def latex_text(value: object) -> str:
    text = "".join(LATEX_WORDS.get(character, character) for character in _one_line(value))
    if isinstance(value, Bold):
        return rf"\textbf{{\boldmath {text}}}" if "$" in text else rf"\textbf{{{text}}}"
    # At the start of a row, these would be read as options of the line break before it.
    return "{}" + text if text.startswith(("[", "*")) else text


def markdown(table: pd.DataFrame) -> str:
    head, *body = ([markdown_text(cell) for cell in row] for row in _rows(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def latex(table: pd.DataFrame, caption: str, rules: Collection[int] = ()) -> str:
    """Needs the booktabs package. A rule is drawn above each row whose number is in `rules`."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in _rows(table))
    alignment = "l" * table.shape[1]
    lines = [
        r"\begin{table}",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        head,
        r"\midrule",
        *(f"\\midrule\n{row}" if number in rules else row for number, row in enumerate(body)),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _rows(table: pd.DataFrame) -> list[list[object]]:
    return [list(table.columns), *table.fillna("").to_numpy().tolist()]
