"""SQL helpers, and everything that differs by database vendor."""
