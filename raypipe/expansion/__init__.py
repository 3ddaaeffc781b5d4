"""How the trees of one problem are grown."""
