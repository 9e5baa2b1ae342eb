"""What steps and transfers cost in seconds, learnt from the workers' reports."""
