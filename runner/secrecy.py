"""Keeping passwords and tokens out of whatever is stored or shown."""

import re

SECRET_NAME = re.compile("token|secret|passw|credential|key|auth", re.IGNORECASE)
