"""What `trimtab run` does."""
