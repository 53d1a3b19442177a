# Your own tables, one for each party, joined on an ID.
_target_: vfl_repro.data.Parties
files: null  # each party's table: {bank: a.csv, shop: b.csv}
id: null  # the column that matches rows, or each party's: {bank: customer, shop: account}
label: null  # the column with each row's class, in one of the files
drop: []  # columns to leave out: age in every file, shop.age in one
categorical: []  # columns whose numbers are codes
numeric: []  # columns to keep as measurements, though they look like IDs
dates: null  # formats that the cells leave in doubt: {born: "%d/%m/%Y"}
latest_year: null  # the latest year that a two-digit year can stand for
missing: null  # the marks of a missing cell; null is the usual ones, such as NA
schema: null  # the schema.yaml of an earlier run, edited or not
scale: true  # false keeps the numbers as they are in the files
decimal: null  # point or comma, where a file leaves 1,234 in doubt
encoding: null  # of the text files; null detects each one's
sheet: null  # of the workbooks; null takes the one with the ID
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
