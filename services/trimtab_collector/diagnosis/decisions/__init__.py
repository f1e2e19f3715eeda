"""When a diagnosis opens, what it concludes, and when it closes."""
