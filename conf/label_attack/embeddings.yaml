# The main directions of the client's trained embeddings.
embeddings:
  _target_: vfl_repro.inference.Embeddings
embedding_clusters:
  _target_: vfl_repro.inference.EmbeddingClusters
