"""From sources to a committed dataset: plan, run, commit. It knows no kind."""
