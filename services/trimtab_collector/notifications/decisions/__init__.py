"""What counts as one incident, and how it is put into words."""
