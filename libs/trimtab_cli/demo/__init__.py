"""`trimtab demo`: a tour, and the small training program that it shows things on."""
