"""Attacks on embeddings. Each holds only an oracle."""
