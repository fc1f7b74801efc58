"""A small ledger that uses midaz_streaming."""
