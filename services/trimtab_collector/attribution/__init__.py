"""Who runs where: what schedulers say of containers, tasks, experiments and nodes."""
