"""Writers, relays and consumers under faults, and a checker that shares no code with the app."""
