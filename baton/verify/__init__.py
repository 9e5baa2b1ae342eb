"""`baton verify`: whether an answer is the same however its prompt reaches a decode worker."""
