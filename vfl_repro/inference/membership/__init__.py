"""Who was in the training set, from a model's predictions."""
