"""One module to a rule. Its file name is the rule's name, and it exports `RULE`."""
