# Default of Credit Card Clients: 30,000 rows, 23 features, 2 classes.
_target_: vfl_repro.data.Credit
path: null  # the CSV or Excel file; null finds or downloads it
root: ${data_root}  # searched when no path is given
clients: null  # share the columns evenly; null is 7, or as many as columns names
columns: null  # each client's columns: {bank: [AGE, PAY_0], shop: [BILL_AMT1]}
schema: null  # the schema.yaml of an earlier run, edited or not
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 50  # rounds of plain Thompson sampling before E-TS prunes
task: credit  # the architecture of model=paper
