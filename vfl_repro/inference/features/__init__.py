"""A curious server rebuilds a client's features from its embeddings."""
