# Your own table: CSV, TSV, Excel, Parquet or ARFF.
_target_: vfl_repro.data.Table
path: null  # the table's file
label: null  # the column with each row's class
header: true  # false if the first row is data; columns are then numbered from 1
id: null  # rows that share this column's value stay in one split; null looks for IDs
clients: null  # share the columns evenly; null is 4, or as many as columns names
columns: null  # each client's columns: {bank: [income, debt], shop: [orders]}
drop: []  # columns to leave out
categorical: []  # columns whose numbers are codes
numeric: []  # columns to keep as measurements, though they look like IDs
dates: null  # formats that the cells leave in doubt: {born: "%d/%m/%Y"}
latest_year: null  # the latest year that a two-digit year can stand for
missing: null  # the marks of a missing cell; null is the usual ones, such as NA
schema: null  # the schema.yaml of an earlier run, edited or not
scale: true  # false keeps the numbers as they are in the file
decimal: null  # point or comma, where the file leaves 1,234 in doubt
encoding: null  # of a text file; null detects it
sheet: null  # of a workbook; null takes the one with the label
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
