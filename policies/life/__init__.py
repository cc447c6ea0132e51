"""The rules of life issues: the Oracle, the simulated user, the rule-based agent and the search for counterfactuals."""
