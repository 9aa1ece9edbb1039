"""A run's journal: its metrics, launches, saves and stops, as lines of JSON. No torch."""
