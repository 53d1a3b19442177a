"""The server's attacks. Each holds only what `leakage.server` describes."""
