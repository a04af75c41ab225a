"""From what a user passed to a traced model: names, data, parameters, terms and checks."""
