"""Many runs: a sweep makes them, and a report sums them up."""
