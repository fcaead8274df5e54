"""The same worker behind a module of the job's own, which is never preloaded."""

import worker  # noqa: F401
