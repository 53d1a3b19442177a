# The rows that a recording holds. It is the default with messages=FILE: see docs/recording.md.
_target_: vfl_repro.data.Recorded
path: ${oc.select:messages,null}  # the recording
split_seed: 0  # draws the split, for whatever is trained here

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
