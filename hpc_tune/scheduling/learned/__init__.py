"""`scheduler: learned`: a policy that `benchmarks/learned` trains by reinforcement learning."""
