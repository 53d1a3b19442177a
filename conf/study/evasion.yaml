# @package _global_
# A bandit chooses the clients to corrupt, and an attack perturbs their embeddings.
defaults:
  - /dataset: digits
  - /model: small
  - /bandit: ets
  - /attack: nes
  - /defense: none
  - /protocol: strict
  - _self_

study: evasion
positive: null  # the class to catch, by name; null is the rare one, if any is
threshold: null  # a row is positive from this probability on; null: the highest class wins, or as an export says
threat:
  goal: untargeted  # or targeted
  corrupt: 2  # C, the clients corrupted in a round
  reach: bounded  # by beta; or any embedding that the server accepts; or edited features
  trusted: []  # clients that are never corrupted, by name or by number from 1
  clip: null  # true: under reach=any the server clips each value to its range on training data; null: only a built-in model's does
  share: 1.0  # under reach=features, how much of its range a feature may move
  fixed: []  # under reach=features, the columns that nobody can edit, by name
  beta: 0.3  # the bound, as a share of the range of a sample's corrupted embeddings
  queries: 2000  # Q, the budget for each sample
  target: null  # a class's number; null draws a wrong class for each sample
  repeats: 1  # copies of each query whose replies are averaged; all of them count
  one_target: ${by_protocol:false,true}  # without a target, draw one class for the whole run
  range: ${by_protocol:sample,auto}  # or value, batch or pool; auto is pool if `pool` is set, else batch
  bound_on: ${by_protocol:rows,offsets}  # offsets lets a probe lie one bound from the current point
  clamp: ${by_protocol:false,true}  # clamp all embeddings to the range
  success: ${by_protocol:any_row,steps}  # steps: probes do not count, and checks are free
asr_over: ${by_protocol:attacked,batch}  # batch counts samples that start at the goal as failures
rounds: 750  # each attacks one batch through one arm
batch_size: ${oc.select:dataset.batch_size,32}  # B, the samples in a round
split: test  # validation is for tuning
pool: null  # draw rounds from only this many samples
resample: false  # draw rounds with replacement, so that a small pool's rewards keep their noise
pool_seed: 0  # draws the pool and the targets
attack_seed: 0  # the attack's noise, and a randomised server's
measure_arms: null  # find every arm's ASR, for regret; null does when it costs no more than the rounds
certify: false  # prove what no attack can do, and attack the rest with gradients
cross_check: []  # more attacks for robust_accuracy, through every arm: [white_box,square]
bracket: 100  # samples on which certify also tries smaller and larger bounds
export: null  # a folder for the model as safetensors; true is the run's own
evidence: null  # a folder for each sample's outcome and adversarial input; true is the run's own
regression: false  # also report a logistic regression's accuracy on the same split
store: true  # share outcomes among runs
fast: true  # compute the honest clients' share of a linear first layer once per sample
chunk: null  # rows evaluated at once, which bounds memory; null follows from the model's width
