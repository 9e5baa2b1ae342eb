"""Starting a cluster's processes and keeping them running, on this machine or on Ray."""
