"""Keeps a cluster's resources and the stored experiments and operators in step.

Start at `experiments`, which takes in what kubectl applies, and shows its `status`. `operators`
does the same for BenchmarkOperators, with `installs`, `helm` and `sources`. Only the Kubernetes
runner's backend starts any of this.
"""
