"""inversion=solve, and its linear algebra."""
