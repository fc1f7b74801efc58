"""Functions that run inside a contender's process, called by name from the parts."""
