"""The built-in live page, and the routes that feed it and Prometheus."""
