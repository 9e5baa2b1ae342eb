"""The router's own index, placement and admission, over modelled workers and a simulated clock."""
