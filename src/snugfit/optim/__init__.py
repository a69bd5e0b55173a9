"""The user's own optimizer, stepped on a few weights at a time. None of its mathematics is written here."""
