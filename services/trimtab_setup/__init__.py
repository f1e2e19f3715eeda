"""`trimtab-setup`, which makes secrets and logins before the services start. See `__main__`."""
