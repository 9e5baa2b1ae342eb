# k3-rank on one H200, fitted to plain vLLM's profile: 4.4 s for 100,000 cold tokens, and 42 and
# 74 ms of kernels for 704 tokens on histories of 40,000 and 100,000.
shares_device: true
launch_seconds: 0.02  # assumed, with prompt graphs
step_seconds: 0.006
prefill_token_seconds: 2.2e-5
prefill_pair_seconds: 3.7e-10
history_token_seconds: 2.7e-7
decode_seconds: 1.0e-4
decode_pair_seconds: 8.0e-9
# Assumed, for nvlink_intra. TCP was measured at 5.0e-10.
pull_seconds: 0.01
pull_byte_seconds: 2.0e-11
pool_byte_seconds: 1.0e-9
num_ranks: 1
reload_byte_seconds: 2.4e-11
state_bytes: 56171520
block_tokens: 768
max_tokens: 131072
prefill:
  capacity_bytes: 6GiB
  host_bytes: 7GiB
decode:
  capacity_bytes: 18GiB
  host_bytes: 17GiB
  step_tokens: 8192
