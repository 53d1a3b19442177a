# @package _global_
# Which party can do what to a model, what can be proved, and which change helps.
defaults:
  - /dataset: digits
  - /model: small
  - /defense: none
  - _self_

study: audit
positive: null  # the class to catch, by name; null is the rare one, if any is
threshold: null  # a row is positive from this probability on; null: the highest class wins, or as an export says
threat:
  reach: any  # what robust_accuracy and certified_accuracy are under; or features, or bounded
  corrupt: null  # the largest coalition; null is 2, or 1 if there are only two parties
  trusted: null  # parties that never attack, by name or number from 1; null is the one whose file holds the label
  clip: null  # true: under reach=any the server clips each value to its range on training data; null: only a built-in model's does
  share: 1.0  # under reach=features, how much of its range a feature may move
  fixed: []  # under reach=features, the columns that nobody can edit, by name
  beta: 0.1  # under reach=bounded, how much of its range a value may move
  range: value  # each value's own range; sample is the paper's, which depends on units
  queries: 300  # for each black-box attack on a sample
  repeats: 1  # copies of each query whose replies are averaged
  goal: untargeted  # a flip to any class counts, whatever these two say
  target: null  # plays no part, as for goal
betas: [0.01, 0.03, 0.3]  # tried beside threat.beta
checks: [evasion, labels, features, membership, gradients, backdoor]  # those left out are reported as not tested
worth: true  # train without each untrusted party, to see how much AUC it is worth
messages: null  # a recording of your own training, on which labels and features are then checked: see docs/recording.md
fixes: true  # search for one plan against the broken findings, and audit that too
auc_budget: 0.05  # the most AUC that the plan may cost
require: null  # exit with status 3 unless these hold: {robust_accuracy: ">=0.5"}
minutes: null  # a time budget; run the same command again to go on
workers: null  # processes that work side by side, with the same results; null is one for each core
precision: 0.05  # sampling stops once a finding's interval is this narrow on either side
pool: 2000  # the most decisions to attack under one threat
examples: 3  # real rows, with edits that flip them, in examples.csv; 0 keeps all rows out of the record
examples_on_page: false  # true also shows them on the page
export: null  # a folder for the plan's model, or else the audited one, as safetensors; true is the run's own
