# Sourced by `make run`: Ray's settings for one machine. `mlx-fleet up` sets its own.
export RAY_USAGE_STATS_ENABLED=0
export RAY_LOGGER_LEVEL=warning RAY_SERVE_LOG_TO_STDERR=0 PYTHONWARNINGS=ignore
export RAY_ROTATION_MAX_BYTES=10485760 RAY_ROTATION_BACKUP_COUNT=3
# Ray would take two request_stats events for repeats of one line.
export RAY_DEDUP_LOGS=0
export RAY_worker_niceness=0
export RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="${RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER:-0}"
