"""The job gets no further. The collector decides that, in `diagnosis/decisions/hang_rules.py`."""

from trimtab_analysis.causes.cause import Cause
from trimtab_core.states import CauseName

CAUSE = Cause(CauseName.HANG, is_failure=True)
