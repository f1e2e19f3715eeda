"""ClusterD's TrainingDataTrace API and its `data-trace-JOB` ConfigMaps."""
