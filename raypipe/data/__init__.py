"""Questions, corpora and the generated sample world."""
