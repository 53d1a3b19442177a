# Evasion: an autoencoder of clean embeddings comes before the top model.
_target_: vfl_repro.evasion.ManifoldProjection
width: 32  # of the bottleneck
steps: 1500  # training batches
seed: 0  # of the autoencoder's training
