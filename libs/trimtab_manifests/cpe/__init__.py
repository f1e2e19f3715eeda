"""CPE's benchmarks. `manifest` reads one into a `matrix` of `jobs`, and `results` sums them up."""
