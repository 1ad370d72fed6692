from typing import ClassVar

from gputally.rules import columns
from gputally.rules.policies._time_limit import ExcessiveTime, layouts

_MAIL, _LOG, _TABLE = layouts("GPU")


class ExcessiveTimeGpu(ExcessiveTime, frozen=True, kw_only=True):
    """Owners whose completed jobs asked for far more GPU time than they ran for."""

    UNIT: ClassVar = "GPU"
    TITLE: ClassVar = "Excessive Run Time Limits for GPU Jobs"
    SUBJECT: ClassVar = "Requesting Too Much Time for GPU Jobs"
    COST: ClassVar = "{unused_hours:,.0f} GPU-hours planned for and never needed"
    MAIL_COLUMNS: ClassVar = (*_MAIL, columns.GPUS)
    LOG_COLUMNS: ClassVar = _LOG
    TABLE_COLUMNS: ClassVar = _TABLE


RULE = ExcessiveTimeGpu
