"""A curious client infers the labels from the gradients that it is sent."""
