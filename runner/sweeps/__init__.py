"""Many runs: sweeping over flags, and comparing what came of it."""
