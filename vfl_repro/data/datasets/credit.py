"""Default of Credit Card Clients (Yeh and Lien 2009)."""

from dataclasses import dataclass

from vfl_repro.data.datasets.base import PublishedTask
from vfl_repro.data.datasets.columns import SchemaSetting, load_schema, require_schema
from vfl_repro.data.datasets.table import TableTask, follow_schema, hand_out
from vfl_repro.data.downloads import Remote
from vfl_repro.data.names import find_column
from vfl_repro.data.tables.schema import ColumnSchema, Schema
from vfl_repro.data.types import VerticalData
from vfl_repro.records.notes import PARTIAL_DATA, Note

ROWS = 30_000
LABEL = "default payment next month"
CLASS_TITLES = {"0": "no default", "1": "default"}
# An even split of the 23 columns in the file's order, which happens to follow their meaning.
SEVEN_CLIENTS = {
    "profile": ("LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE"),
    "age and recent repayment": ("AGE", "PAY_0", "PAY_2", "PAY_3"),
    "earlier repayment": ("PAY_4", "PAY_5", "PAY_6"),
    "recent bills": ("BILL_AMT1", "BILL_AMT2", "BILL_AMT3"),
    "earlier bills": ("BILL_AMT4", "BILL_AMT5", "BILL_AMT6"),
    "recent payments": ("PAY_AMT1", "PAY_AMT2", "PAY_AMT3"),
    "earlier payments": ("PAY_AMT4", "PAY_AMT5", "PAY_AMT6"),
}
FEATURES = tuple(name for names in SEVEN_CLIENTS.values() for name in names)


@dataclass(kw_only=True)
class Credit(TableTask, PublishedTask):
    """Default of Credit Card Clients: 30,000 card holders in 23 columns.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The CSV or Excel file. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: How many clients share the columns evenly. None is 7, or as many as `columns` has.
        columns: Each client's name and columns.
        schema: A `Schema`, its plain data or its YAML file. What it has fitted is not fitted again.
    """

    schema: SchemaSetting = None

    name = "credit"
    default_clients = len(SEVEN_CLIENTS)
    folders = ("credit",)
    files = (
        "UCI_Credit_Card.csv",
        "UCI_Credit_Card.csv.gz",
        "default of credit card clients.xls",
        "default+of+credit+card+clients.zip",
        "default_of_credit_card_clients.csv.gz",
    )
    remotes = (
        Remote(
            "https://huggingface.co/datasets/scikit-learn/credit-card-clients/resolve/"
            "f809522649eaf948ad40a11ed575c4bb4d4460c1/UCI_Credit_Card.csv",
            "a0f0ab49d6326671d6cd83be5c88dcf18007025fe9a53ecd699119c871176ca1",
        ),
        Remote(
            "https://archive.ics.uci.edu/static/public/350/default+of+credit+card+clients.zip",
            "56c885f84457f6680f8438f02bfcdac9579323d8a94465ee5f26e32baa727602",
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.schema = require_schema(self.schema)

    def load(self) -> VerticalData:
        from vfl_repro.data.readers.table import read_table
        from vfl_repro.data.tables.features import schema_reader

        given = load_schema(self.schema)
        schema = self._published_schema() if given is None else self.with_parties(given)
        grid = read_table(self.locate(), LABEL)
        for name in (LABEL, *FEATURES):
            find_column(name, list(grid.cells), "dataset=credit", grid.source)
        grid.notes.clear()  # they are about the file's format, and every format gives one result
        contents = follow_schema(schema_reader(grid, schema), schema)
        if len(contents.labels) != ROWS:
            sample = f"a sample of {len(contents.labels):,} of its {ROWS:,} rows"
            grid.notes.append(Note(f"Not the complete Credit data: {sample}.", PARTIAL_DATA))
        return self.share_columns(contents)

    def _published_schema(self) -> Schema:
        shares = self.named_shares(FEATURES, "Credit") or self.even_shares(FEATURES)
        if not self.columns and len(shares) == len(SEVEN_CLIENTS):
            shares = SEVEN_CLIENTS
        label = ColumnSchema(LABEL, role="label", type="category", reason="as published")
        features = [ColumnSchema(name, type="number", reason="as published") for name in FEATURES]
        return Schema(hand_out([label, *features], shares), class_titles=CLASS_TITLES)
