"""The kinds of fault, each with the right answer and a public report of its like."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    cause: str
    function: str
    """Empty where no function of the script is at fault."""
    report: str
    """A thread on GitHub."""


KINDS = {
    "slow_getitem": Kind("data_loader", "augment", "fastai/fastai#2812"),
    "slow_collate": Kind("data_loader", "pad_batch", "huggingface/transformers#19822"),
    "epoch_stall": Kind("data_loader", "bucket_by_length", "open-mmlab/mmpose#923"),
    "evaluation": Kind("evaluation", "evaluate", "yangheng95/PyABSA#69"),
    "saves": Kind("checkpoint", "save_compressed", "deepchem/deepchem#458"),
    "weight_average": Kind("user_code", "update_average", "ultralytics/ultralytics#25315"),
    "histograms": Kind("user_code", "log_histograms", "marin-community/marin#925"),
    "python_metric": Kind("user_code", "token_accuracy", "NVIDIA-Merlin/models#511"),
    "python_in_forward": Kind("user_code", "build_mask", "varsha33/LCL_loss#2"),
    "growing_history": Kind("user_code", "running_accuracy", "Lightning-AI/torchmetrics#1461"),
    "gc_collect": Kind("garbage_collection", "free_memory", "google/tunix#2086"),
    "anomaly_detection": Kind("debug_mode", "", "yenchenlin/nerf-pytorch#42"),
    "new_shapes": Kind("compilation", "", "jax-ml/jax#15412"),
    "jit_in_loop": Kind("compilation", "weight_norm", "patrick-kidger/equinox#1141"),
    "postprocessing": Kind(
        "user_code", "decode_spans", "triton-inference-server/fastertransformer_backend#99"
    ),
    "reread_file": Kind(
        "user_code", "load_vocabulary", "triton-inference-server/fastertransformer_backend#99"
    ),
    "larger_batches": Kind("workload_imbalance", "", "lightseekorg/TorchSpec#13"),
    "rival": Kind("host_contention", "", "allenai/allentune#5"),
}
