"""From a request to its plan: the queue, admission, the cluster's state and the options' prices."""
