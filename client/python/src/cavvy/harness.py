"""The package's names once more, for code that imported them from `litellm.harness`."""

from cavvy import *  # noqa: F403
