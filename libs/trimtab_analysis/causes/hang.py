"""No step ends. Only the collector can see that, in `diagnosis/decisions/hang.py`."""

from trimtab_analysis.causes.cause import Cause
from trimtab_core.states import CauseName

CAUSE = Cause(CauseName.HANG, is_failure=True)
