"""Tables as Markdown and LaTeX, with every cell kept as text."""

import re

import pandas as pd

LATEX_WORDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "β": r"$\beta$",
    "γ": r"$\gamma$",
    "ξ": r"$\xi$",
    "×": r"$\times$",
    "−": "$-$",
} | {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}


def markdown_text(value: object) -> str:
    text = " ".join(str(value).split())
    return re.sub(r"([\\`*|]|<(?! )|\](?=[(\[])|(?<!\w)_)", r"\\\1", text)


def latex_text(value: object) -> str:
    return "".join(LATEX_WORDS.get(character, character) for character in str(value))


def markdown(table: pd.DataFrame) -> str:
    head, *body = ([markdown_text(cell) for cell in row] for row in _rows(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def latex(table: pd.DataFrame, caption: str) -> str:
    """Needs the booktabs package."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in _rows(table))
    lines = [r"\begin{table}", rf"\caption{{{latex_text(caption)}}}"]
    lines += [
        rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
    ]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _rows(table: pd.DataFrame) -> list[list[object]]:
    return [list(table.columns), *table.fillna("").to_numpy().tolist()]
