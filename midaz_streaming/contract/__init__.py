"""The Midaz wire format and lifecycle rules, free of Django."""
