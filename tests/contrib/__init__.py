"""Projects that use other packages as their docs say. Each has its own settings."""
