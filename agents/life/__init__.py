"""The actors of a life episode. Each role has a rule-based actor and a model-based one."""
