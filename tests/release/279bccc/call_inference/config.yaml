study: inference
secret: labels
party: shop
seed: 0
known_rows: null
scored_rows: 2000
model:
  epochs: 1
  batch_size: 128
  learning_rate: 0.001
defense:
  _target_: vfl_repro.inference.defenses.gradient_noise.MaxNorm
label_attack:
  norm:
    _target_: vfl_repro.inference.labels.gradients.Norm
    epoch: 1
    scale: batch
  direction:
    _target_: vfl_repro.inference.labels.gradients.Direction
    epoch: 1
    scale: sample
  clusters:
    _target_: vfl_repro.inference.labels.gradients.Clusters
    epoch: 1
    scale: sample
  axes:
    _target_: vfl_repro.inference.labels.gradients.Axes
    epoch: 1
    scale: sample
  norm_across:
    _target_: vfl_repro.inference.labels.gradients.Norm
    epoch: null
    scale: batch
  direction_across:
    _target_: vfl_repro.inference.labels.gradients.Direction
    epoch: null
    scale: batch
  clusters_across:
    _target_: vfl_repro.inference.labels.gradients.Clusters
    epoch: null
    scale: sample
  weighted_clusters_across:
    _target_: vfl_repro.inference.labels.gradients.Clusters
    epoch: null
    scale: batch
  axes_across:
    _target_: vfl_repro.inference.labels.gradients.Axes
    epoch: null
    scale: sample
  sign:
    _target_: vfl_repro.inference.labels.gradients.Sign
    epoch: null
    scale: batch
  embeddings:
    _target_: vfl_repro.inference.labels.embeddings.Embeddings
  embedding_clusters:
    _target_: vfl_repro.inference.labels.embeddings.EmbeddingClusters
  completion:
    _target_: vfl_repro.inference.labels.embeddings.Completion
    labels: null
