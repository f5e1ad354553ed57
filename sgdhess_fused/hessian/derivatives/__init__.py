"""Second derivatives. `registry` says which operator has which; the others hold the formulas."""
