"""One trial of an unedited job: it gets settings, does no harm, is measured, and is stopped.

`start.run_trial` is the way in. It starts `__main__` as a process of its own, whose `supervisor`
runs the job behind the `guard` and gives its steps to `measure`. The job's side is `trimtab.trial`.
"""
