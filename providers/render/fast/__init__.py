"""The stages' fast forms. Each gives the exact answer of the stock form, or steps aside."""
