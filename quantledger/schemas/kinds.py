"""The stage kinds whose records a gate, a report or the pipeline reads in a way of its own."""

CHOICE = "choice"
CHOSEN = "chosen"
COMMAND = "command"
DROP_OVERLAP = "drop-overlap"
EQUIVALENT = "equivalent"
EVIDENCE = "evidence"
EXPLAIN = "explain"
FUNCTION = "function"
HEAL_TENSORS = "heal-tensors"
KLD_SUMMARY = "kld-summary"
OVERLAP = "overlap"
SWEEP = "sweep"
TEACHER_AUDIT = "teacher-audit"
TIMING = "timing"
WINDOWS = "windows"

MAKE_WINDOWS = (WINDOWS, DROP_OVERLAP)
