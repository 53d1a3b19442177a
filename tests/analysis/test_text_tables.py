import re

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from vfl_repro.analysis.text_tables import latex, markdown

NAMES = st.lists(
    st.sampled_from([*"|\\`*_[]()<>&#~$%{}^\n\r a", "&lt;", "<b>", "[a](b)", "\\\\", "~~"]),
    max_size=8,
).map(lambda parts: "".join(parts) + "x")


@given(NAMES, NAMES)
def test_a_markdown_table_shows_its_names_as_written(head, cell):
    tokens = MarkdownIt("js-default", {"html": True}).parse(
        markdown(pd.DataFrame([[cell, 1]], columns=[head, "n"]))
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in parts] for parts in cells] == [
        [("text", " ".join(text.split()))] for text in (head, "n", cell, "1")
    ]


@given(NAMES)
def test_a_name_adds_no_row_cell_or_command_to_a_latex_table(name):
    lines = latex(pd.DataFrame({"name": [name], "n": 1}), name).splitlines()
    assert len(lines) == 10
    cell, end = lines[6].split(" & ")
    assert end == r"1 \\"
    assert not cell.startswith(("[", "*"))
    plain = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|^\{\}", "", cell)
    assert not set(plain) & set("\\&%$#_{}^~")


def test_greek_letters_become_latex_commands():
    assert r"\caption{$\beta$=0.1, $\epsilon$" in latex(pd.DataFrame({"a": [1]}), "β=0.1, ε")
