"""What each page asks of the services, and what it makes of the answers."""
