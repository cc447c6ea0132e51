"""structlog output for operators, through the standard logger `fabula`. It never contains story text or keys."""

import logging

import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("fabula"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.LogfmtRenderer(key_order=["timestamp", "event"]),
    ],
    cache_logger_on_first_use=True,
)
