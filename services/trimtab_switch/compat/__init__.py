"""Other systems' wire protocols."""
