"""Making sure that row i is the same sample for every client and for the labels."""

from collections.abc import Mapping

import pandas as pd

from vfl_repro.federation.own.arrays import Input
from vfl_repro.federation.own.findings import Findings

BY_POSITION = "or pass arrays (.to_numpy()) if the rows already match by position"


def line_up(
    shares: Mapping[str, list[Input]], labels: Input | None, found: Findings
) -> dict[str, list[Input]]:
    """The shares, by what messages call them, with frames in the order of the labels.

    Without `labels` any common order will do.
    """
    inputs = [(what, one) for what, share in shares.items() for one in share]
    if not inputs:
        return {}
    anchor_name, anchor = inputs[0] if labels is None else ("the labels", labels)
    wrong = {what: len(one) for what, one in inputs if len(one) != len(anchor)}
    there = f"{len(anchor):,} labels" if labels is not None else f"{len(anchor):,} in {anchor_name}"
    found.problems += [
        f"{what} have {count:,} samples, but there are {there}. Give every client the same "
        "samples, in the same order."
        for what, count in wrong.items()
    ]
    indexed = [(what, one.index) for what, one in inputs if one.index is not None]
    if wrong or not indexed:
        return dict(shares)

    def following(index: pd.Index) -> int:
        return sum(index.equals(other) for _, other in indexed)

    arrays = [one for _, one in inputs if one.index is None]
    if labels is not None and labels.index is not None:
        name, reference = "the labels", labels.index
    else:
        name, reference = max(indexed, key=lambda pair: following(pair[1]))
        name = name[0].lower() + name[1:]
        arrays += [] if labels is None else [labels]
    # Rows without an index follow the order that most frames have, if there is one.
    sure = not arrays or 2 * following(reference) > len(indexed)
    return {
        what: [_matched(one, what, reference, name, sure, found) for one in share]
        for what, share in shares.items()
    }


def _matched(
    one: Input, what: str, reference: pd.Index, name: str, sure: bool, found: Findings
) -> Input:
    index = one.index
    if index is None or index.equals(reference):
        return one
    same_rows = index.is_unique and reference.is_unique and bool(index.isin(reference).all())
    # 0, 1, 2, ... may name the samples, or only count them after a reset_index.
    counting = any(each.equals(pd.RangeIndex(len(each))) for each in (index, reference))
    if same_rows and sure and not counting:
        found.notes.append(f"{what} were put in the order of {name}, by their index.")
        return one.in_order_of(reference)
    if same_rows:
        found.problems.append(
            f"{what} have the index of {name} in another order, and it is not clear which rows "
            f"belong together. Put them in one order with .loc[index], {BY_POSITION}."
        )
    elif counting:
        found.notes.append(
            f"{what} and {name} differ in their index, and one of the two only counts rows. "
            "They were matched by position."
        )
    else:
        found.problems.append(
            f"{what} and {name} differ in their index, which has other samples or repeats some. "
            f"Select the same samples with .loc[index], {BY_POSITION}."
        )
    return one
