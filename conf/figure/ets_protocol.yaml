name: ets_protocol
title: What each departure of the authors' code is worth
about: >-
  E-TS on FashionMNIST, targeted, C=2, β=0.15, t0=80. Each row adds one setting to those above it, from
  protocol=strict to protocol=authors, and its gain is paired by seed with the row above. ASR is that of
  the last tenth of the rounds, and "settled" is the share of the rounds after 140 that the favourite arm
  has. The last two rows, the top's pools and the training, are run only at the paper's scale. The claim
  on the pool's range compares 21 rounds of random arms.
base: >-
  study=evasion model=paper dataset=fashion_mnist threat.goal=targeted threat.beta=0.15
  threat.queries=2000 rounds=750 pool=256 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
quick: seed=range(3) threat.queries=2000
reference: rounds=300 pool=32 threat.queries=500 measure_arms=false model.epochs=10 model.select_on=test
every_sweep: {panel: E-TS, measures: [final_asr, late_share_of_favourite]}
sweeps:
  - {run: protocol=strict, series: strict}
  - {adds: threat.one_target=true, series: one target}
  - {adds: threat.range=pool, series: range of the pool}
  - {adds: attack.units=absolute, series: absolute σ and step}
  - {adds: threat.bound_on=offsets, series: bound on offsets}
  - {adds: threat.clamp=true, series: clamp}
  - {adds: attack.noise=own, series: own probe noise}
  - {adds: threat.success=steps, series: only steps succeed}
  - {adds: asr_over=batch, series: ASR over the batch}
  - {adds: bandit.posterior=std, series: posterior's std}
  - {adds: bandit.maximum=integer, series: integer maximum}
  - {adds: bandit.competitive=authors, series: competitive set}
  - {run: protocol=authors model.batch_size=128 model.epochs=null model.select_on=validation, series: three pools, only_at: paper}
  - {run: protocol=authors, series: training, only_at: paper}
  - run: protocol=authors bandit=random rounds=21 measure_arms=false threat.range=pool,batch
    quick: rounds=21 pool=256 model.batch_size=128 model.epochs=null model.select_on=validation
    reference: rounds=21 pool=128 batch_size=32
    series: "{threat.range}"
    measures: [asr]
columns: 4
plots:
  - {measure: final_asr, kind: bars, xlabel: ASR}
  - {measure: gain_in_asr, steps_of: final_asr, kind: bars, xlabel: Gain in ASR}
  - {measure: late_share_of_favourite, kind: bars, xlabel: Settled}
  - {measure: gain_in_settling, steps_of: late_share_of_favourite, kind: bars, xlabel: Gain in settling}
replicates: 10
claims:
  - {text: The wider range raises ASR, measure: final_asr, of: {series: range of the pool}, minus: {series: one target}, above: 0}
  - {text: The authors' attack and bandit give a higher ASR, measure: final_asr, of: {series: competitive set}, minus: {series: strict}, above: 0}
  - {text: The integer maximum makes E-TS settle, measure: late_share_of_favourite, of: {series: integer maximum}, minus: {series: posterior's std}, above: 0}
  - {text: A pool's range adds under 0.05 to the ASR of a batch's, measure: asr, of: {series: pool}, minus: {series: batch}, below: 0.05}
