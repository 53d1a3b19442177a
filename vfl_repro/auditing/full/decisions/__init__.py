"""Which decisions a party can flip: attacks and proofs, sampling, the ranking, and examples."""
