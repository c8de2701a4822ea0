"""One log format for every process, on standard error. A record may bring named `fields`."""

import json
import logging


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "timestamp": self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z"),
            "level": record.levelname,
            "target": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + "".join(fields)


def configure_logging(level: str, as_json: bool) -> None:
    """`level` applies to this project's loggers; libraries report warnings and worse."""
    handler = logging.StreamHandler()
    plain = _PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else plain)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for part in ("launcher", "router", "server"):
        logging.getLogger(f"text_generation_{part}").setLevel(level)
