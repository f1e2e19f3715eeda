"""ClusterD's TrainingDataTrace API (`api`) and its `data-trace-JOB` ConfigMaps (`config_maps`)."""
