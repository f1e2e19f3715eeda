"""What is running now and what it uses, for `trimtab top`, the console and Prometheus."""
