"""Servers that defend against evasion."""
