"""Finds the ranks that a hung job waits for, from what each has enqueued and completed.

`progress` is what a rank tells of itself, `waits` judges that, and `findings` puts the judgement
into words. The rest reads PyTorch's Flight Recorder dumps into that form.
"""
