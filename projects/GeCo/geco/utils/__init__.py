"""Files, logging, devices and distributed helpers."""
