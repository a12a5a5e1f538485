"""The parts of the sweep stage: prompts, the order of runs, checks and figures."""
