"""Search algorithms and label tries. They depend on no architecture."""
