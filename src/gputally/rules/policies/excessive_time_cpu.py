from typing import ClassVar

from gputally.rules.policies._time_limit import ExcessiveTime, layouts

_MAIL, _LOG, _TABLE = layouts("CPU")


class ExcessiveTimeCpu(ExcessiveTime, frozen=True, kw_only=True):
    """Owners whose completed jobs asked for far more CPU time than they ran for."""

    UNIT: ClassVar = "CPU"
    TITLE: ClassVar = "Excessive Run Time Limits for CPU Jobs"
    SUBJECT: ClassVar = "Requesting Too Much Time for CPU Jobs"
    COST: ClassVar = "{unused_hours:,.0f} CPU-hours planned for and never needed"
    MAIL_COLUMNS: ClassVar = _MAIL
    LOG_COLUMNS: ClassVar = _LOG
    TABLE_COLUMNS: ClassVar = _TABLE


RULE = ExcessiveTimeCpu
