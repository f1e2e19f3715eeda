"""Where trials run. Each runner is a folder, and `machine` is what two of them share."""
