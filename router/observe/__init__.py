"""What the router tells operators: metrics, traces, logs and the dashboard's data."""
