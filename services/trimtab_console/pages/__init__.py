"""The pages that only the console has. Those that reports share are in `trimtab_present.pages`."""
