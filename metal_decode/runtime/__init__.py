"""Running a model: the step loops, sampling, generations, and the reuse of prefixes."""
