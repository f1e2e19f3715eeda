"""The names of what a rank can be doing. Nested phases make a path, such as evaluation/forward."""

STEP = "step"
FORWARD = "forward"
# A pass, within a step, of the model that is being trained, which trains nothing.
INFERENCE = "inference"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
LOADING = "loading"
COMMUNICATION = "communication"
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"
COMPILATION = "compilation"
COLLECTION = "collection"
# Followed by the name that `job.span` was given.
SPAN = "span:"

# These two hold samples of other processes and threads, and none of the rank's own time.
WORKER = "worker"
THREAD = "thread"

SEPARATOR = "/"
