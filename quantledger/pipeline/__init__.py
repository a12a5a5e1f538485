"""Plan, order, reuse or run, record, receipt."""
