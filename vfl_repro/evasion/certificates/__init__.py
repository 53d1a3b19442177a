"""Proofs that no attack can flip a sample. No code is shared with the attacks, which check them."""
