"""Tables as Markdown and LaTeX, with every cell kept as text."""

import re
import unicodedata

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
}
LATEX_WORDS |= {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
LATEX_WORDS |= {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in GREEK}


def _one_line(value: object) -> str:
    printable = "".join(character if character.isprintable() else " " for character in str(value))
    return " ".join(printable.split())


def markdown_text(value: object) -> str:
    markup = r"([\\`*|~$]|<(?! )|&(?=#?\w+;)|\](?=[(\[])|(?<!\w)_|_(?!\w))"
    return re.sub(markup, r"\\\1", _one_line(value))


def latex_text(value: object) -> str:
    text = "".join(LATEX_WORDS.get(character, character) for character in _one_line(value))
    # At the start of a row, these would be read as options of the line break before it.
    return "{}" + text if text.startswith(("[", "*")) else text


def markdown(table: pd.DataFrame) -> str:
    head, *body = ([markdown_text(cell) for cell in row] for row in _rows(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def latex(table: pd.DataFrame, caption: str) -> str:
    """Needs the booktabs package."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in _rows(table))
    alignment = "l" * table.shape[1]
    lines = [
        r"\begin{table}",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _rows(table: pd.DataFrame) -> list[list[object]]:
    return [list(table.columns), *table.fillna("").to_numpy().tolist()]
