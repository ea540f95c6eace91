"""Data: workload suites, the regression baseline, and configs that were tuned on a real GPU."""
