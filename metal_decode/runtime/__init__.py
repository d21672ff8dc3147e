"""Running a model: the step loops, sampling, speculation, generations, and the reuse of prefixes."""
