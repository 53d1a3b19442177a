"""The one federation: its modules, the exchange across its cut layer, and its training."""
