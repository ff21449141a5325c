"""What a user declares: layouts, rules, consistency modes, algorithms and plans."""
