"""CPE's benchmarks: their manifests, their jobs and their results. Decisions only."""
